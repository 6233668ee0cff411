//! qmail's log lines, which qmailanalog and its kin parse.

use std::fmt::Write;

use nextmail_mail::{LogText, MessageId, Outcome, Verdict};
use nextmail_queue::{Channel, Entry};
use nextmail_system::log::lines;
use parking_lot::Mutex;

use crate::delivery::Job;

pub struct Log(Mutex<Counts>);

struct Counts {
    limits: [usize; 2],
    running: [usize; 2],
    deliveries: u64,
    is_exiting: bool,
}

impl Counts {
    fn write_with_status(&self, mut text: String) {
        let ([local, remote], [local_limit, remote_limit]) = (self.running, self.limits);
        let ending = if self.is_exiting { " exitasap" } else { "" };
        let _ = writeln!(text, "status: local {local}/{local_limit} remote {remote}/{remote_limit}{ending}");
        lines(&text);
    }
}

impl Log {
    pub fn new(limits: [usize; 2]) -> Self {
        let counts = Counts { limits, running: [0; 2], deliveries: 0, is_exiting: false };
        counts.write_with_status(String::new());
        Self(Mutex::new(counts))
    }

    pub fn new_message(&self, Entry { id, size, envelope, uid, origin, .. }: &Entry) {
        let sender = LogText(envelope.sender.as_bytes());
        lines(&format!(
            "new msg {id}\ninfo msg {id}: bytes {size} from <{sender}> qp {} uid {uid}\n",
            origin.receipt_number(*id)
        ));
    }

    /// Each recipient is a delivery with a number of its own. Returns the first.
    pub fn starting(&self, channel: Channel, jobs: &[Job]) -> u64 {
        let mut counts = self.0.lock();
        let first = counts.deliveries + 1;
        let mut text = String::new();
        let routes =
            jobs.iter().flat_map(|job| job.recipients.iter().map(|(_, route)| (job.entry.id, route)));
        for (number, (id, route)) in (first..).zip(routes) {
            let address = LogText(route.address().as_bytes());
            let _ = writeln!(text, "starting delivery {number}: msg {id} to {} {address}", channel.name());
            counts.deliveries = number;
        }
        counts.running[channel as usize] += 1;
        counts.write_with_status(text);
        first
    }

    pub fn finished(&self, first: u64, channel: Channel, outcomes: &[Outcome]) {
        let mut text = String::new();
        for (number, outcome) in (first..).zip(outcomes) {
            let verdict = match outcome.verdict {
                Verdict::Success => "success",
                Verdict::Deferral => "deferral",
                Verdict::Failure => "failure",
            };
            let _ = writeln!(text, "delivery {number}: {verdict}: {}", LogText(&outcome.text));
        }
        let mut counts = self.0.lock();
        counts.running[channel as usize] -= 1;
        counts.write_with_status(text);
    }

    pub fn bounced(&self, id: MessageId, bounce: MessageId) {
        lines(&format!("bounce msg {id} qp {bounce}\n"));
    }

    pub fn discarded_bounce(&self, id: MessageId) {
        lines(&format!("triple bounce: discarding bounce/{id}\n"));
    }

    pub fn ended(&self, ids: &[MessageId]) {
        lines(&ids.iter().map(|id| format!("end msg {id}\n")).collect::<String>());
    }

    pub fn exiting_soon(&self) {
        let mut counts = self.0.lock();
        counts.is_exiting = true;
        counts.write_with_status(String::new());
    }

    pub fn exiting(&self) {
        lines("status: exiting\n");
    }
}
