//! `queue-runner`: stands in for `queue-submit` where a confined program's mail must go through
//! the site's `QMAILQUEUE`. It chooses the program itself, so its caller gains no way to run others.
//! It also reads tcprules files for `smtpd`, whose sandbox hides them.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixListener;

use nextmail_control::Settings;
use nextmail_control::tcprules::{Caller, Rule, TcpRules};
use nextmail_ipc::submit::{self, Request};
use nextmail_ipc::{Link, inherited};
use nextmail_mail::Origin;
use nextmail_oneshot::Enqueue;
use nextmail_system::descriptors::Inherited;
use nextmail_system::{Ids, signals};

/// Each may be a scanner of some size.
const MOST_PROGRAMS: usize = 256;

pub fn run() -> anyhow::Result<()> {
    let listener: UnixListener = Inherited::claim()?.one(inherited::LISTENER)?;
    signals::drain_on_term()?;
    let own = Ids::current().uid;
    nextmail_ipc::serve(&listener, |uid| if uid == own { MOST_PROGRAMS } else { 0 }, |link, _| converse(link))
}

fn converse(link: Link) -> io::Result<()> {
    let mut link = link.with_limit(submit::FRAME_LIMIT).with_timeout(submit::LONGEST_PAUSE)?;
    let (mut unfinished, mut rule) = (None, Ok(Rule::default()));
    loop {
        let (origin, content, envelope) = match link.receive()? {
            Request::Piece { origin, content, envelope } => (origin, content, envelope),
            Request::Rule { service, client } => {
                rule = find_rule(service, client);
                link.send(&rule)?;
                continue;
            }
            _ => return Err(io::Error::other("only messages are taken here")),
        };
        let queue = match &mut unfinished {
            Some(queue) => queue,
            None => {
                let rule = std::mem::replace(&mut rule, Ok(Rule::default())).map_err(io::Error::other)?;
                let variables = [variables(&origin), rule.variables].concat();
                unfinished.insert(Enqueue::open(&nextmail_oneshot::root(), origin, &variables))
            }
        };
        queue.write_all(content)?;
        if let Some((envelope, queue)) = envelope.and_then(|envelope| Some((envelope, unfinished.take()?))) {
            let _busy = signals::busy()?;
            link.send(&queue.commit(&envelope))?;
        }
    }
}

fn find_rule(service: &str, client: IpAddr) -> Result<Rule, String> {
    let (rules, ip) = (TcpRules::load().map_err(|faults| faults.to_string())?, client.to_string());
    rules.find(service, &Caller { ip: ip.as_bytes(), ..Caller::default() }).map_err(|error| error.to_string())
}

/// What a filter would learn from tcpserver.
fn variables(origin: &Origin) -> Vec<(OsString, OsString)> {
    let Origin::Network { client, trusted } = origin else { return Vec::new() };
    let known = [("PROTO", "TCP".into()), ("TCPREMOTEIP", client.to_string())];
    let all = known.into_iter().chain(trusted.then(|| ("RELAYCLIENT", String::new())));
    all.map(|(name, value)| (name.into(), value.into())).collect()
}
