//! Carrying out a plan, line by line. The first failure stops everything, and nothing is undone.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom, Write};
use std::time::{Duration, Instant};

use bstr::{BString, ByteSlice};
use nextmail_ipc::mailbox::Mailbox;
use nextmail_ipc::submit::Receipt;
use nextmail_mail::header::HeaderScan;
use nextmail_mail::{Address, Envelope, Notify, Outcome, Verdict, tally};
use nextmail_maildir::{Batch, NotDelivered, Ticket};

use crate::instructions::Instruction;
use crate::program::{Ending, Finished, Program};
use crate::{Plan, environment, mbox};

/// What a delivery needs from outside its own process.
pub trait Services {
    fn run(&mut self, program: &Program, message: &File) -> io::Result<Finished>;
    fn queue(&mut self, envelope: &Envelope, message: &mut dyn BufRead) -> Receipt;

    /// What a program is to read. `message` is at its start.
    fn program_input(&mut self, message: &mut dyn BufRead) -> io::Result<File> {
        private_copy(message)
    }
}

/// Deliveries that are reported together, so that their Maildir files can be synced together.
pub struct Deliveries<S> {
    services: S,
    deadline: Instant,
    batch: Batch,
    /// A success that has a ticket, with its line, holds only once that is committed.
    outcomes: Vec<(Outcome, Option<(Ticket, BString)>)>,
}

impl<S: Services> Deliveries<S> {
    /// `time_limit` is shared by all their programs and waits for locks.
    pub fn new(services: S, time_limit: Duration) -> Self {
        Self {
            services,
            deadline: Instant::now() + time_limit,
            batch: Batch::default(),
            outcomes: Vec::new(),
        }
    }

    /// `envelope` has at most this one recipient.
    pub fn add(&mut self, mailbox: &Mailbox, envelope: &Envelope, message: &mut (impl BufRead + Seek)) {
        let plan = match Plan::find(mailbox) {
            Ok(plan) => plan,
            Err(outcome) => return self.outcomes.push((outcome, None)),
        };
        let mut delivery = Delivery {
            plan: &plan,
            envelope,
            message,
            all: self,
            uncommitted: None,
            output: BString::default(),
        };
        let mut outcome = delivery.follow_plan().unwrap_or_else(|outcome| outcome);
        outcome.text.splice(..0, delivery.output.drain(..));
        outcome.shorten();
        let uncommitted = delivery.uncommitted;
        self.outcomes.push((outcome, uncommitted));
    }

    /// In the order that they were added.
    pub fn finish(mut self) -> Vec<Outcome> {
        let settle = |(outcome, uncommitted)| commit(&mut self.batch, uncommitted).err().unwrap_or(outcome);
        self.outcomes.into_iter().map(settle).collect()
    }
}

fn commit(batch: &mut Batch, uncommitted: Option<(Ticket, BString)>) -> Result<(), Outcome> {
    uncommitted
        .map_or(Ok(()), |(ticket, line)| batch.commit(ticket).map_err(|error| unwritable(&line, &error)))
}

struct Delivery<'a, Message, S> {
    plan: &'a Plan<'a>,
    envelope: &'a Envelope,
    message: &'a mut Message,
    all: &'a mut Deliveries<S>,
    /// The last line's Maildir file. It is committed before anything else is done.
    uncommitted: Option<(Ticket, BString)>,
    output: BString,
}

fn unreadable(error: io::Error) -> Outcome {
    Outcome::deferral("4.3.0", format_args!("Cannot read the message: {error}."))
}

fn unwritable(path: &[u8], error: &io::Error) -> Outcome {
    let status = if nextmail_system::disk::is_full(error) { "4.3.1" } else { "4.2.1" };
    Outcome::deferral(status, format_args!("Cannot write to {}: {error}.", path.as_bstr()))
}

impl<Message: BufRead + Seek, S: Services> Delivery<'_, Message, S> {
    fn follow_plan(&mut self) -> Result<Outcome, Outcome> {
        let delivered_to = environment::delivered_to(self.plan.target);
        if self.has_header_line(&delivered_to).map_err(unreadable)? {
            return Err(Outcome::failure(
                "5.4.6",
                "This message is in a loop: it has been delivered here before.",
            ));
        }
        let head = [environment::return_path(&self.envelope.sender), delivered_to.clone()].concat();
        let size = self.message.seek(SeekFrom::End(0)).map_err(unreadable)?;
        let (mut files, mut programs, mut forwards) = (0, 0, Vec::new());
        for instruction in self.plan.instructions() {
            commit(&mut self.all.batch, self.uncommitted.take())?;
            self.message.rewind().map_err(unreadable)?;
            match instruction? {
                Instruction::Maildir(line) => {
                    files += 1;
                    self.store_in_maildir(line, &head, size)?;
                }
                Instruction::Mbox(line) => {
                    files += 1;
                    let head = [&environment::from_line(&self.envelope.sender)[..], &head].concat();
                    mbox::append(&self.plan.path(line), &head, self.message, self.all.deadline)
                        .map_err(|error| unwritable(line, &error))?;
                }
                Instruction::Program(command) => {
                    programs += 1;
                    if !self.run(command)? {
                        break;
                    }
                }
                Instruction::Forward(address) => forwards.push(Address::new(address)),
            }
        }
        let mut report = tally(files, forwards.len(), programs);
        if !forwards.is_empty() {
            commit(&mut self.all.batch, self.uncommitted.take())?;
            let envelope = self.forward_envelope(forwards)?;
            self.message.rewind().map_err(unreadable)?;
            match self.all.services.queue(&envelope, &mut delivered_to.chain(&mut *self.message)) {
                Ok(queued) => report += &format!("qp {}\n", queued.id),
                Err(refusal) => {
                    let outcome = if refusal.is_permanent() { Outcome::failure } else { Outcome::deferral };
                    return Err(outcome(refusal.status(), format!("Cannot forward: {refusal}.")));
                }
            }
        }
        Ok(Outcome::new(Verdict::Success, report))
    }

    /// RFC 3461 §5.2.7: an alias keeps the sender's DSN wishes, but for the success that we report
    /// ourselves. A list, which takes its own bounces, starts afresh.
    fn forward_envelope(&self, addresses: Vec<Address>) -> Result<Envelope, Outcome> {
        let Envelope { sender, recipients, returned, envelope_id, smtputf8 } = self.envelope;
        let mut forward =
            Envelope { smtputf8: *smtputf8, ..Envelope::new(self.plan.new_sender(sender)?, addresses) };
        if let Some(original) = recipients.first().filter(|_| forward.sender == *sender) {
            (forward.returned, forward.envelope_id) = (*returned, envelope_id.clone());
            for recipient in &mut forward.recipients {
                recipient.notify = original.notify.map(|notify| Notify { success: false, ..notify });
                recipient.original = original.original.clone();
            }
        }
        Ok(forward)
    }

    fn has_header_line(&mut self, line: &[u8]) -> io::Result<bool> {
        let (mut scan, mut found) = (HeaderScan::new(line.len()), false);
        self.message.rewind()?;
        while !scan.has_ended() && !found {
            let bytes = self.message.fill_buf()?;
            scan.feed(bytes, |seen| found |= seen == &line[..line.len() - 1]);
            match bytes.len() {
                0 => break,
                length => self.message.consume(length),
            }
        }
        Ok(found)
    }

    fn store_in_maildir(&mut self, line: &[u8], head: &[u8], size: u64) -> Result<(), Outcome> {
        let maildir = self.plan.maildir(line).map_err(|error| unwritable(line, &error))?;
        let ticket =
            self.all.batch.add(&maildir, head, self.message, size).map_err(|refusal| match refusal {
                NotDelivered::OverQuota => Outcome::failure("5.2.2", "The mailbox is full."),
                NotDelivered::Io(error) => unwritable(line, &error),
            })?;
        self.uncommitted = Some((ticket, line.into()));
        Ok(())
    }

    /// Returns whether the next line is wanted.
    fn run(&mut self, command: &[u8]) -> Result<bool, Outcome> {
        let (target, new_sender) = (self.plan.target, self.plan.new_sender(&self.envelope.sender)?);
        let program = Program {
            command: command.into(),
            home: target.home.clone(),
            variables: environment::variables(target, &self.envelope.sender, &new_sender, self.plan.default),
            time_limit: self.all.deadline.saturating_duration_since(Instant::now()),
        };
        let cannot =
            |error| Outcome::deferral("4.3.0", format_args!("Cannot run a .qmail program: {error}."));
        let Finished { ending, output } = self
            .all
            .services
            .program_input(self.message)
            .and_then(|copy| self.all.services.run(&program, &copy))
            .map_err(cannot)?;
        self.output.extend(output.iter().flat_map(|output| output.iter()));
        let silent = |code| {
            if output.as_ref().is_some_and(|output| output.is_empty()) {
                format!("A .qmail program exited with {code}.\n")
            } else {
                String::new()
            }
        };
        match ending {
            Ending::Exit(0) => Ok(true),
            Ending::Exit(99) => Ok(false),
            Ending::Exit(code @ (100 | 64 | 65 | 70 | 76 | 77 | 78 | 112)) => {
                Err(Outcome::new(Verdict::Failure, silent(code)))
            }
            Ending::Exit(code) => Err(Outcome::new(Verdict::Deferral, silent(code))),
            Ending::Signal => Err(Outcome::deferral("4.3.0", "A .qmail program was killed by a signal.")),
            Ending::TimedOut => {
                Err(Outcome::deferral("4.3.0", "A .qmail program ran out of time and was stopped."))
            }
        }
    }
}

/// One for each program: what an earlier one left in the background may still be reading its own.
pub fn private_copy(message: &mut (impl BufRead + ?Sized)) -> io::Result<File> {
    let (mut writable, path) = tempfile::NamedTempFile::with_prefix("nextmail.")?.into_parts();
    let readable = File::open(&path)?;
    path.close()?;
    while let bytes @ [_, ..] = message.fill_buf()? {
        writable.write_all(bytes)?;
        let length = bytes.len();
        message.consume(length);
    }
    Ok(readable)
}
