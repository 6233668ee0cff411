//! `qmail-showctl`. Installers parse its first lines, so those keep qmail's form.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use bstr::{BStr, ByteSlice};
use nextmail_adopt::accounts::SHOWN_USERS;
use nextmail_control::{Accounts, Control, layout};
use nextmail_oneshot::Failure;

use crate::readers;

/// Stands for the content of `control/me`.
const ME: &str = "@ME@";

/// What each file is for, and its value when absent. The readers know the defaults of numbers.
#[rustfmt::skip]
const MEANINGS: &[(&str, &str, &str)] = &[
    ("allowbarelf", "Whether a bare LF may end a line in SMTP", ""),
    ("authsenders", "Routes chosen by the sender", "none"),
    ("badhelo", "HELO names to refuse", "none"),
    ("badhelonorelay", "HELO names to refuse from strangers", "none"),
    ("badmailfrom", "Senders to refuse", "none"),
    ("badmailfromnorelay", "Senders to refuse from strangers", "none"),
    ("badmailto", "Recipients to refuse", "none"),
    ("badmailtonorelay", "Recipients to refuse from strangers", "none"),
    ("badpatterns", "Whether lines of the bad lists may be patterns", "1"),
    ("badrcptto", "Recipients to refuse", "none"),
    ("badrcpttonorelay", "Recipients to refuse from strangers", "none"),
    ("bouncefrom", "The user that bounces come from", "MAILER-DAEMON"),
    ("bouncehost", "The host that bounces come from", ME),
    ("bouncemaxbytes", "The largest message that a bounce returns whole", ""),
    ("brtlimit", "Refused recipients before hanging up, or 0 for any", ""),
    ("concurrencyhost", "Deliveries at once to one host", ""),
    ("concurrencyincoming", "SMTP clients at once", ""),
    ("concurrencylocal", "Local deliveries at once", ""),
    ("concurrencyperaddress", "SMTP clients at once from one stranger", ""),
    ("concurrencyremote", "Remote deliveries at once", ""),
    ("databytes", "The largest message in bytes, or 0 for any", ""),
    ("defaultdelivery", "Where mail goes without a .qmail file, unless qmail-start is told", "./Mailbox"),
    ("defaultdomain", "The domain added to a host with no dot", ME),
    ("defaulthost", "The host added to an injected address with none", ME),
    ("doublebouncehost", "The host that gets failed bounces", ME),
    ("doublebounceto", "The user who gets failed bounces", "postmaster"),
    ("envnoathost", "The domain of a recipient with none", ME),
    ("helohost", "The name given to other servers", ME),
    ("idhost", "The host in new Message-IDs", ME),
    ("ids", "The user and group of each program", "the caller's"),
    ("listen", "The ports that `nextmail run` opens", "none"),
    ("localiphost", "The domain that stands for this host's address", ME),
    ("locals", "Domains delivered to system accounts", ME),
    ("maildirquota", "Whether maildirsize quotas are enforced", "1"),
    ("maxrcpt", "Recipients of one message, or 0 for the most", ""),
    ("me", "This host's name", "missing"),
    ("moreipme", "More addresses that count as this host", "none"),
    ("morercpthosts.cdb", "More domains that strangers may send to", "none"),
    ("notipme", "Addresses that do not count as this host", "none"),
    ("notlshosts", "Servers that get no TLS", "none"),
    ("outgoingip", "Addresses to send from", "the system's choice"),
    ("percenthack", "Domains where user%host is rewritten", "none"),
    ("plusdomain", "The domain added to a host that ends in a plus", ME),
    ("qmailqueue", "The program that takes mail in place of qmail-queue", "none"),
    ("qmailremote", "The program that sends mail in place of qmail-remote", "none"),
    ("qmqpservers", "The servers that qmail-qmqpc tries", "none"),
    ("queuelifetime", "Seconds that a message may wait", ""),
    ("rcpthosts", "Domains that strangers may send to", "those of locals and virtualdomains"),
    ("relayclients", "Clients that may relay", "none"),
    ("resolver", "Name servers", "the system's"),
    ("smtpauth", "Whether qmail-smtpd offers AUTH where SMTPAUTH is not set", ""),
    ("smtpgreeting", "The SMTP greeting", ME),
    ("smtproutes", "Fixed routes", "none"),
    ("tcprules", "The tcprules file of each service", "none"),
    ("timeoutconnect", "Seconds to wait for a connection", ""),
    ("timeoutlocal", "Seconds for the programs of one delivery", ""),
    ("timeoutqmailqueue", "Seconds for each wait on the program that stands in for qmail-queue", ""),
    ("timeoutqmailremote", "Seconds for the program that stands in for qmail-remote", ""),
    ("timeoutremote", "Seconds to wait for a server", ""),
    ("timeoutsmtpd", "Seconds to wait for a client", ""),
    ("tlshosts", "Servers that must prove themselves by TLS", "none"),
    ("tlstickets", "Whether TLS session tickets are issued", ""),
    ("virtualdomains", "Virtual domains, with their users", "none"),
];

pub fn run() -> Result<u8, Failure> {
    let root = nextmail_oneshot::enter_root()?;
    let present = fs::read_dir(layout::CONTROL).map_err(|error| {
        Failure::temporary(format_args!("cannot list {}/control: {error}", root.display()))
    })?;
    let mut control = Control::default();
    let (accounts, _): (Accounts, _) = control.examine();
    let mut out = io::BufWriter::new(io::stdout().lock());
    write_build(&mut out, &root, &accounts)?;

    let (mut faults, mut names) = (BTreeSet::new(), BTreeSet::<String>::new());
    for (_, reader) in readers::all(&accounts) {
        faults.extend(reader(&mut control));
        names.extend(
            control.files().filter_map(|path| path.iter().nth(1)).map(|name| name.to_string_lossy().into()),
        );
    }
    for name in &names {
        write_file(&mut out, &mut control, name)?;
        for fault in faults.iter().filter(|fault| fault.file.ends_with(name)) {
            writeln!(out, "Fault: {fault}")?;
        }
    }
    let present: BTreeSet<String> =
        present.flatten().map(|file| file.file_name().to_string_lossy().into()).collect();
    for name in present.difference(&names) {
        writeln!(out, "\n{name}: Not a setting; `nextmail check` says whether anything uses it.")?;
    }
    out.flush()?;
    Ok(0)
}

fn write_build(out: &mut impl Write, root: &Path, accounts: &Accounts) -> io::Result<()> {
    let Accounts { alias, qmaild, qmaill, qmailp, qmailq, qmailr, qmails, .. } = accounts;
    let uids: [u32; SHOWN_USERS.len()] =
        [alias.uid, qmaild.uid, qmaill.uid, 0, qmailp.uid, qmailq.uid, qmailr.uid, qmails.uid];
    writeln!(out, "qmail home directory: {}.", root.display())?;
    writeln!(out, "user-ext delimiter: -.")?;
    writeln!(out, "paternalism (in decimal): 2.")?;
    writeln!(out, "user ids: {}.", uids.map(|uid| uid.to_string()).join(", "))?;
    writeln!(out, "group ids: {}, {}.", qmaild.gid, qmailq.gid)
}

/// This output gets pasted into requests for help.
fn without_login(name: &str, entry: &BStr) -> String {
    let is_route = ["smtproutes", "authsenders"].contains(&name);
    match entry.find_byteset("| \t").filter(|_| is_route) {
        Some(end) => format!("{} (the rest is hidden)", &entry[..end]),
        None => entry.to_string(),
    }
}

fn write_file(out: &mut impl Write, control: &mut Control, name: &str) -> io::Result<()> {
    let described = MEANINGS.iter().find(|(found, ..)| *found == name);
    let (meaning, default) =
        described.map_or(("Its value", "none"), |(_, meaning, default)| (meaning, default));
    let is_present = control.path(name).exists();
    let values = match control.number_read(name) {
        Some(number) => vec![number.to_string()],
        None if !is_present && default == ME => vec![control.me().to_string()],
        None if !is_present => vec![default.into()],
        None if control.path(name).is_dir() => vec!["a directory".into()],
        // Never shown, since it may hold a key.
        None if name.ends_with(".pem") => vec!["a certificate".into()],
        None if name.ends_with(".cdb") => vec!["a compiled table".into()],
        None => {
            let entries = control.list(name, |entry| Ok(without_login(name, entry))).unwrap_or_default();
            let has_one_value = default == ME && name != "locals" || name == "me";
            entries.into_iter().take(if has_one_value { 1 } else { usize::MAX }).collect()
        }
    };
    write!(out, "\n{name}: {}{meaning}:", if is_present { "" } else { "(Default.) " })?;
    match &values[..] {
        [] => writeln!(out, " none."),
        [value] => writeln!(out, " {value}."),
        values => writeln!(out, "\n  {}", values.join("\n  ")),
    }
}
