//! Showing a queued message to a person or a script. Strangers wrote it, so it cannot steer a terminal.

use std::io::{self, IsTerminal, Read, Write};

use anyhow::{Result, anyhow};
use bstr::ByteSlice;
use nextmail_mail::{Origin, Verdict, date, printable};
use nextmail_queue::{Channel, Progress, Queue, Status};
use serde_json::json;

use super::selection::Selected;

fn state(progress: &Progress) -> &'static str {
    match next_attempt(progress) {
        _ if progress.held => "held",
        Some(_) => "deferred",
        None => "active",
    }
}

fn next_attempt(progress: &Progress) -> Option<u64> {
    Channel::ALL.into_iter().filter_map(|channel| progress.due(channel)).filter(|&due| due > 0).min()
}

fn recipient_state(status: &Status) -> &'static str {
    match status.last.as_ref().map(|outcome| outcome.verdict) {
        None => "waiting",
        Some(Verdict::Deferral) => "deferred",
        Some(Verdict::Success) => "delivered",
        Some(Verdict::Failure) => "failed",
    }
}

fn reason(status: &Status) -> Option<String> {
    let text = status.last.as_ref()?.text.trim_ascii();
    (!text.is_empty()).then(|| printable(text))
}

fn origin(origin: &Origin) -> (&'static str, Option<String>) {
    match origin {
        Origin::Network { client, trusted } => {
            (if *trusted { "trusted" } else { "stranger" }, Some(client.to_string()))
        }
        Origin::Bounce => ("bounce", None),
        Origin::Forward => ("forward", None),
        Origin::Local | Origin::QueueProgram(_) => ("local", None),
    }
}

pub fn json(out: &mut impl Write, Selected { id, loaded }: &Selected) -> Result<()> {
    let (entry, progress) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            return Ok(writeln!(
                out,
                "{}",
                json!({ "id": id, "state": "damaged", "reason": error.to_string() })
            )?);
        }
    };
    let recipients =
        entry.envelope.recipients.iter().zip(progress.recipients()).map(|(recipient, status)| {
            json!({
                "address": recipient.address.as_bytes().to_str_lossy(),
                "state": recipient_state(status),
                "channel": status.route.as_ref().map(|_| status.channel().name()),
                "reason": reason(status),
            })
        });
    let (origin, client) = origin(&entry.origin);
    let facts = json!({
        "id": id,
        "state": state(progress),
        "born": date::iso(entry.born).to_string(),
        "next_attempt": next_attempt(progress).map(|time| date::iso(time).to_string()),
        "size": entry.size,
        "origin": origin,
        "client": client,
        "uid": entry.uid,
        "sender": entry.envelope.sender.as_bytes().to_str_lossy(),
        "recipients": recipients.collect::<Vec<_>>(),
    });
    Ok(writeln!(out, "{facts}")?)
}

pub fn summary(out: &mut impl Write, Selected { id, loaded }: &Selected) -> Result<()> {
    let (entry, progress) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => return Ok(writeln!(out, "{id}  damaged: {error}")?),
    };
    let until = next_attempt(progress).map(|time| format!(" until {}", date::iso(time))).unwrap_or_default();
    let (born, sender) = (date::iso(entry.born), printable(entry.envelope.sender.as_bytes()));
    writeln!(out, "{id}  {born}  {} bytes  <{sender}>  {}{until}", entry.size, state(progress))?;
    for (recipient, status) in entry.envelope.recipients.iter().zip(progress.recipients()) {
        let reason = reason(status).map(|reason| format!("  {reason}")).unwrap_or_default();
        writeln!(
            out,
            "    {:9} <{}>{reason}",
            recipient_state(status),
            printable(recipient.address.as_bytes())
        )?;
    }
    Ok(())
}

pub fn whole(out: &mut impl Write, queue: &Queue, message: &Selected, is_raw: bool) -> Result<()> {
    let path = queue.message_path(message.id);
    let (entry, _) =
        message.loaded.as_ref().map_err(|error| anyhow!("{} is damaged: {error}", path.display()))?;
    let mut content = queue.content(entry)?;
    if !is_raw {
        summary(out, message)?;
        let (origin, client) = origin(&entry.origin);
        writeln!(out, "    origin    {origin}, {}\n", client.unwrap_or(format!("UID {}", entry.uid)))?;
    }
    let is_terminal = io::stdout().is_terminal();
    let mut buffer = vec![0; 64 << 10];
    let mut previous = 0;
    while let amount @ 1.. = content.read(&mut buffer)? {
        for byte in buffer[..amount].iter_mut().filter(|_| is_terminal) {
            // The second test is for the C1 controls, as UTF-8.
            let is_control = byte.is_ascii_control() && !b"\n\t".contains(byte)
                || previous == 0xc2 && (0x80..0xa0).contains(byte);
            previous = *byte;
            *byte = if is_control { b'?' } else { *byte };
        }
        out.write_all(&buffer[..amount])?;
    }
    Ok(())
}
