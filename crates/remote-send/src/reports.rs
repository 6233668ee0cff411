//! The output of `qmail-remote`: a report for each recipient (`r` taken, `h` refused, `s` deferred),
//! up to the last that was offered, and then one for the message (`K`, `D`, `Z`). A NUL byte ends each.

use bstr::ByteSlice;
use nextmail_mail::{Outcome, RemoteReply, Verdict};

pub struct Attempted {
    pub outcome: Outcome,
    /// The answer to its RCPT, if there was one.
    pub was_taken: Option<bool>,
}

pub fn write(recipients: &[Attempted]) -> Vec<u8> {
    let is_refused = |recipient: &Attempted| recipient.was_taken == Some(false);
    let rank =
        |outcome: &&Outcome| (outcome.verdict != Verdict::Success, outcome.verdict != Verdict::Deferral);
    let of_message =
        recipients.iter().filter(|one| !is_refused(one)).map(|one| &one.outcome).min_by_key(rank);
    let Some(of_message) = of_message else {
        let host = recipients.iter().find_map(|one| Some(&one.outcome.remote.as_ref()?.host));
        let text = format!("Giving up on {}.\n", host.map_or("the host".into(), ToString::to_string));
        let refusals = recipients.iter().flat_map(|one| refusal(&one.outcome));
        return refusals.chain(record(b'D', text.as_bytes())).collect();
    };
    let shares_fate = |one: &Attempted| !is_refused(one) && one.outcome.verdict == of_message.verdict;
    let last_with_report = recipients.iter().rposition(|one| one.was_taken.is_some() || !shares_fate(one));
    let report = |one| if shares_fate(one) { record(b'r', b"") } else { refusal(&one.outcome) };
    let reported = &recipients[..last_with_report.map_or(0, |last| last + 1)];
    reported.iter().flat_map(report).chain(for_message(of_message)).collect()
}

pub fn for_message(outcome: &Outcome) -> Vec<u8> {
    let letter = match outcome.verdict {
        Verdict::Success => b'K',
        Verdict::Deferral => b'Z',
        Verdict::Failure => b'D',
    };
    record(letter, &outcome.text)
}

fn refusal(outcome: &Outcome) -> Vec<u8> {
    record(if outcome.verdict == Verdict::Failure { b'h' } else { b's' }, &outcome.text)
}

/// A NUL byte in a server's reply must not start a report of its own.
fn record(letter: u8, text: &[u8]) -> Vec<u8> {
    [&[letter], &text.replace("\0", "?")[..], b"\0"].concat()
}

/// The outcome for the one recipient that a program was given. `None` if it made no report.
pub fn read(output: &[u8], host: &[u8]) -> Option<Outcome> {
    let reports =
        || output.split_inclusive(|&byte| byte == 0).filter_map(|one| one.strip_suffix(b"\0")?.split_first());
    let of_message = reports().find_map(|(letter, text)| match letter {
        b'K' => Some((Verdict::Success, text)),
        b'Z' => Some((Verdict::Deferral, text)),
        b'D' => Some((Verdict::Failure, text)),
        _ => None,
    });
    let (verdict, text) = match (reports().next()?, of_message) {
        ((b's', own), Some((Verdict::Deferral, more))) => (Verdict::Deferral, [own, more].concat()),
        ((b's', own), _) => (Verdict::Deferral, own.into()),
        ((b'h', own), Some((Verdict::Failure, more))) => (Verdict::Failure, [own, more].concat()),
        ((b'h', own), _) => (Verdict::Failure, own.into()),
        ((b'r', own), Some((verdict, more))) => (verdict, [own, more].concat()),
        (_, of_message) => of_message.map(|(verdict, text)| (verdict, text.into()))?,
    };
    // The bounce takes its status code from the server's words.
    let remote = text.split_once_str("Remote host said: ").map(|(_, said)| RemoteReply {
        host: host.into(),
        reply: bstr::join("\n", said.lines().take_while(|line| line.first().is_some_and(u8::is_ascii_digit)))
            .into(),
        sends_notices: false,
    });
    Some(Outcome { verdict, text: text.into(), remote })
}
