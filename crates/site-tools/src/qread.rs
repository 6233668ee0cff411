//! `qmail-qread`.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use nextmail_control::{Control, layout};
use nextmail_directory::Routing;
use nextmail_mail::{Address, Route, Verdict, date, domain, printable_ascii};
use nextmail_oneshot::Failure;
use nextmail_queue::{Entry, Progress};

pub fn run() -> Result<u8, Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    let mut messages = crate::queue::messages()?;
    // A broken control file must not hide the queue.
    let (routing, _) = Control::default().examine();
    let written = messages.try_for_each(|(id, loaded)| match loaded {
        Ok((entry, progress)) => show(&mut out, &routing, &entry, &progress),
        Err(error) => writeln!(out, "warning: trouble with #{id}: {error}"),
    });
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

fn show(out: &mut impl Write, routing: &Routing, entry: &Entry, progress: &Progress) -> io::Result<()> {
    let born = date::header(entry.born).to_string().replace("-0000", "GMT");
    let mut outcomes = progress.recipients().iter().filter_map(|status| status.last.as_ref());
    let bouncing = if outcomes.any(|outcome| outcome.verdict == Verdict::Failure) { " bouncing" } else { "" };
    writeln!(
        out,
        "{born}  #{}  {}  <{}> {bouncing}",
        entry.id,
        entry.size,
        printable(&entry.envelope.sender)
    )?;
    let routes: Vec<_> = (entry.envelope.recipients.iter().zip(progress.recipients()))
        .map(|(recipient, status)| {
            status.route.clone().unwrap_or_else(|| likely_route(routing, &recipient.address))
        })
        .collect();
    for (channel, is_remote) in [("local", false), ("remote", true)] {
        for (route, status) in routes.iter().zip(progress.recipients()) {
            if route.is_remote() == is_remote {
                let done = if status.is_pending() { "" } else { "  done" };
                writeln!(out, "{done}\t{channel}\t{}", printable(route.address()))?;
            }
        }
    }
    Ok(())
}

/// A route is on disk only after the first attempt. The queue's reader cannot open the directory,
/// so it knows a hosted domain by its home.
fn likely_route(routing: &Routing, address: &Address) -> Route {
    let is_hosted = |address: &Address| {
        domain::host_name(&address.domain_key())
            .is_some_and(|name| Path::new(layout::DOMAINS).join(name).exists())
    };
    match routing.route(address) {
        Route::Remote(address) if is_hosted(&address) => Route::Hosted(address),
        route => route,
    }
}

fn printable(address: &Address) -> String {
    printable_ascii(address.as_bytes(), '_')
}
