//! The notice that a sender gets when every recipient is settled. One format serves two readers:
//! it is an RFC 3464 report, whose first part is in qmail's bounce format, which ezmlm parses.

mod report;

use std::io::{self, Read};

use bstr::BString;
use nextmail_control::{Control, Settings};
use nextmail_mail::{Address, Envelope, MessageId, Outcome, Recipient, Verdict};

pub struct BounceSettings {
    me: BString,
    from: Address,
    /// `None` discards double bounces.
    postmaster: Option<Address>,
    most_bytes: u64,
}

impl Settings for BounceSettings {
    fn read(control: &mut Control) -> Self {
        let from = control.line("bouncefrom").unwrap_or("MAILER-DAEMON".into());
        let postmaster = control.line("doublebounceto").unwrap_or("postmaster".into());
        let postmaster_host = control.host_or_me("doublebouncehost");
        Self {
            me: control.me(),
            from: Address::join(&from, &control.host_or_me("bouncehost")),
            postmaster: (!postmaster.is_empty()).then(|| Address::join(&postmaster, &postmaster_host)),
            most_bytes: control.number("bouncemaxbytes", 50_000).min(report::MOST_COPY_BYTES),
        }
    }
}

/// What the sender of one message should be told.
pub struct Notice<'a> {
    id: MessageId,
    born: u64,
    envelope: &'a Envelope,
    failed: Vec<(&'a Recipient, &'a Outcome)>,
    delivered: Vec<(&'a Recipient, &'a Outcome)>,
}

impl<'a> Notice<'a> {
    /// `outcomes` are in the order of the envelope. `None` if there is nothing to tell.
    pub fn owed(
        id: MessageId,
        born: u64,
        envelope: &'a Envelope,
        outcomes: impl Iterator<Item = Option<&'a Outcome>>,
    ) -> Option<Self> {
        let is_bounce = envelope.sender.is_null() || envelope.sender.is_double_bounce();
        let wanted = |(recipient, outcome): (&'a Recipient, Option<&'a Outcome>)| {
            let outcome = outcome?;
            let passed_on = outcome.remote.as_ref().is_some_and(|remote| remote.sends_notices);
            let is_wanted = match outcome.verdict {
                Verdict::Failure => recipient.wants_failure_notice(),
                Verdict::Success => recipient.wants_success_notice() && !passed_on && !is_bounce,
                Verdict::Deferral => false,
            };
            is_wanted.then_some((recipient, outcome))
        };
        let told = envelope.recipients.iter().zip(outcomes).filter_map(wanted);
        let (failed, delivered): (Vec<_>, Vec<_>) =
            told.partition(|(_, outcome)| outcome.verdict == Verdict::Failure);
        (failed.len() + delivered.len() > 0).then_some(Self { id, born, envelope, failed, delivered })
    }

    /// The notice and its envelope, or `None` if nobody is left to tell: a failed bounce goes to
    /// the postmaster, and if that fails too it is dropped.
    pub fn compose(
        &self,
        settings: &BounceSettings,
        original: impl Read,
    ) -> io::Result<Option<(Envelope, Vec<u8>)>> {
        let sender = self.envelope.sender.without_verp();
        let (from, to) = match &settings.postmaster {
            _ if sender.is_double_bounce() => return Ok(None),
            _ if !sender.is_null() => (Address::default(), sender),
            Some(postmaster) => (Address::double_bounce(), postmaster.clone()),
            None => return Ok(None),
        };
        let message = report::write(self, settings, &to, original)?;
        let smtputf8 = !to.local().is_ascii();
        Ok(Some((Envelope { smtputf8, ..Envelope::new(from, [to]) }, message)))
    }
}
