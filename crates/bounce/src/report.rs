//! The text of a notice.

use std::fmt::Write;
use std::io::{self, Read};

use bstr::ByteSlice;
use nextmail_mail::{Address, Outcome, Recipient, Return, Verdict, date, printable};
use nextmail_system::{clock, process};

use crate::{BounceSettings, Notice};

/// The copy is held in memory, so `bouncemaxbytes` cannot go above this.
pub const MOST_COPY_BYTES: u64 = 1 << 20;

/// RFC 5322 §2.1.1.
const LONGEST_LINE: usize = 998;

/// Leaves room on a line for the name of a field.
const LONGEST_VALUE: usize = 900;

pub fn write(
    notice: &Notice<'_>,
    settings: &BounceSettings,
    to: &Address,
    original: impl Read,
) -> io::Result<Vec<u8>> {
    let (copy, is_whole) = copy(notice, settings, original)?;
    let boundary = format!("{:032x}", u128::from_le_bytes(process::random()?));
    let subject = if notice.failed.is_empty() { "success notice" } else { "failure notice" };
    let copy_type = if is_whole { "message/rfc822" } else { "text/rfc822-headers" };
    let explanation = explanation(notice, settings, is_whole);
    let encoding = |is_ascii| if is_ascii { "" } else { "Content-Transfer-Encoding: 8bit\n" };
    // No preamble: ezmlm passes over paragraphs that start with "--", and then wants the greeting.
    // The small "s" matters: ezmlm-weed throws away whatever has "Auto-Submitted:", spelt just so.
    let head = format!(
        "Date: {date}\nFrom: {from}\nTo: {to}\nSubject: {subject}\nMessage-ID: <{id}.{unique}@{me}>\n\
         Auto-submitted: auto-replied\nMIME-Version: 1.0\n\
         Content-Type: multipart/report; report-type=delivery-status;\n boundary=\"{boundary}\"\n{outer}\n\
         --{boundary}\nContent-Type: text/plain; charset=utf-8\n{first}\n{explanation}\n\
         --{boundary}\nContent-Type: message/delivery-status\n\n{status}\n\
         --{boundary}\nContent-Type: {copy_type}\n{third}\n",
        date = date::header(clock::now()),
        from = settings.from,
        to = clip(&to.with_ascii_domain().to_string()),
        id = notice.id,
        unique = &boundary[..8],
        me = settings.me,
        outer = encoding(explanation.is_ascii() && copy.is_ascii()),
        first = encoding(explanation.is_ascii()),
        third = encoding(copy.is_ascii()),
        status = delivery_status(notice, settings),
    );
    Ok([head.as_bytes(), &copy, format!("\n--{boundary}--\n").as_bytes()].concat())
}

/// The original, or only its header if it is long, was not asked for, or has lines that we may not send.
fn copy(notice: &Notice<'_>, settings: &BounceSettings, original: impl Read) -> io::Result<(Vec<u8>, bool)> {
    let return_path =
        format!("Return-Path: <{}>\n", clip(&notice.envelope.sender.without_verp().to_string()));
    let mut copy = return_path.into_bytes();
    let fits = original.take(settings.most_bytes + 1).read_to_end(&mut copy)? as u64 <= settings.most_bytes;
    // RFC 3461 §4.3: a report with no failure in it returns only the header.
    let is_wanted = !notice.failed.is_empty() && notice.envelope.returned != Some(Return::Headers);
    if fits && is_wanted && copy.lines().all(|line| line.len() <= LONGEST_LINE) {
        return Ok((copy, true));
    }
    let header = copy.lines().take_while(|line| !line.is_empty());
    Ok((
        header.flat_map(|line| [&line[..line.len().min(LONGEST_LINE)], b"\n"]).flatten().copied().collect(),
        false,
    ))
}

fn explanation(notice: &Notice<'_>, settings: &BounceSettings, is_whole: bool) -> String {
    let mut text = format!("Hi. This is the NextMail program at {}.\n", settings.me);
    text += match (notice.failed.is_empty(), notice.envelope.sender.is_null()) {
        (true, _) => "You asked to be told when your message arrived.\n",
        (false, true) => "A bounce could not be delivered to the addresses below, so it comes to you.\n",
        (false, false) => {
            "Your message could not be delivered to the addresses below.\nIt will not be tried again.\n"
        }
    };
    for (recipient, outcome) in &notice.failed {
        let _ = writeln!(text, "\n<{}>:", clip(&printable(recipient.address.as_bytes())));
        // A blank line would end the paragraph, and let the reason pose as another recipient.
        for line in outcome.text.lines().map(printable).filter(|line| !line.trim().is_empty()) {
            let _ = writeln!(text, "{}", clip(&line));
        }
    }
    // ezmlm stops reading at the first paragraph that starts with a dash, so successes come after it.
    let _ = writeln!(
        text,
        "\n--- {} is attached.",
        if is_whole { "The message" } else { "The message's header" }
    );
    for (recipient, outcome) in &notice.delivered {
        let how =
            if outcome.remote.is_some() { "Passed on, with no further notice, for" } else { "Delivered to" };
        let _ = writeln!(text, "{how} {}", clip(&recipient.address.to_string()));
    }
    text
}

fn delivery_status(notice: &Notice<'_>, settings: &BounceSettings) -> String {
    let mut text = String::new();
    if let Some(id) = &notice.envelope.envelope_id {
        let _ = writeln!(text, "Original-Envelope-Id: {}", ascii(id));
    }
    let _ =
        writeln!(text, "Reporting-MTA: dns; {}\nArrival-Date: {}", settings.me, date::header(notice.born));
    for (recipient, outcome) in notice.failed.iter().chain(&notice.delivered) {
        recipient_fields(&mut text, recipient, outcome);
    }
    text
}

fn recipient_fields(text: &mut String, recipient: &Recipient, outcome: &Outcome) {
    text.push('\n');
    if let Some((kind, address)) =
        recipient.original.as_ref().and_then(|original| original.split_once_str(";"))
    {
        let _ = writeln!(text, "Original-Recipient: {}", typed_address(kind, address));
    }
    let action = match (outcome.verdict, &outcome.remote) {
        (Verdict::Failure, _) => "failed",
        (_, Some(_)) => "relayed",
        (_, None) => "delivered",
    };
    let address = typed_address(b"rfc822", &recipient.address.quoted());
    let _ = writeln!(text, "Final-Recipient: {address}\nAction: {action}\nStatus: {}", outcome.status());
    if let Some(remote) = &outcome.remote {
        let reply =
            remote.reply.lines().map(ascii).filter(|line| !line.trim().is_empty()).collect::<Vec<_>>();
        let _ = writeln!(
            text,
            "Remote-MTA: dns; {}\nDiagnostic-Code: smtp; {}",
            ascii(&remote.host),
            reply.join("\n ")
        );
    }
}

/// RFC 6533 §3: an international address, in the 7-bit form that a plain report can carry.
fn typed_address(kind: &[u8], address: &[u8]) -> String {
    if address.is_ascii() {
        return ascii(&[kind, b"; ", address].concat());
    }
    let escape = |c: char| match c {
        '!'..='~' if !"\\+=".contains(c) => c.to_string(),
        _ => format!("\\x{{{:02X}}}", u32::from(c)),
    };
    format!("utf-8; {}", clip(&address.chars().map(escape).collect::<String>()))
}

fn ascii(bytes: &[u8]) -> String {
    printable(bytes).chars().map(|c| if c.is_ascii() { c } else { '?' }).take(LONGEST_VALUE).collect()
}

fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_VALUE)]
}
