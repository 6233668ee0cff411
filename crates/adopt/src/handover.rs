//! The steps of `adopt`, `--revert` and `--commit`, in their order.
//!
//! Each message is made safe in the new queue before it leaves the old one, and nothing can deliver
//! from either until all have moved: NextMail does not start while the mark exists, and qmail
//! lacks its programs.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nextmail_control::{Accounts, layout};

use crate::files::{self, Identity};
use crate::plan::Plan;
use crate::queue::{self, Moved, OldQueue, export, import};
use crate::record::{Phase, Record};
use crate::sender::Restart;
use crate::services::Service;
use crate::{accounts, processes, programs};

const UNFINISHED_REVERT: &str = "a revert was interrupted; finish it with `nextmail adopt --revert`";
const UNFINISHED_COMMIT: &str = "a commit was interrupted; finish it with `nextmail adopt --commit`";

const WHO_NOTICES: [&str; 5] = [
    "Deliveries pause while the queue moves. SMTP and sendmail go on taking mail.",
    "Senders: an address that provably does not exist is refused at RCPT instead of bounced.",
    "Senders: bounces become delivery reports, which ezmlm still reads, and return at most control/bouncemaxbytes.",
    "Users: a .qmail program is stopped, and the mail deferred, after control/timeoutlocal (1200 seconds).",
    "Admins: messages get new ids, and tools that open queue/ themselves give way to `nextmail queue`.",
];

/// Keeps other runs out. The children that move mail share it, so it outlasts a parent that is killed.
pub struct Turn {
    _lock: File,
}

impl Turn {
    pub fn take() -> Result<Self> {
        let root = File::open(".")?;
        processes::wait_for(|| Ok(root.try_lock().is_err().then(|| "another `nextmail adopt`".into())))?;
        Ok(Self { _lock: root })
    }
}

pub struct Adoption {
    record: Record,
    accounts: Accounts,
    queue: OldQueue,
}

impl Adoption {
    /// Changes nothing.
    pub fn plan(accounts: Accounts, services: &[Service]) -> Result<Self> {
        let record = Record::load()?;
        match record.as_ref().map(|record| record.phase) {
            Some(Phase::Reverting | Phase::Reverted) => bail!(UNFINISHED_REVERT),
            Some(Phase::Committing) => bail!(UNFINISHED_COMMIT),
            None if files::is_present(programs::KEPT) => {
                bail!("{} is from an earlier adoption, whose record is lost", programs::KEPT)
            }
            _ => {}
        }
        let queue = OldQueue::open()?;
        let record = record.map_or_else(|| Plan::make(&accounts, services).map(Record::new), Ok)?;
        Ok(Self { record, accounts, queue })
    }

    /// What it will do, and who would notice.
    pub fn describe(&self) -> Result<String> {
        let Self { record, accounts, .. } = self;
        let waiting = queue::left_behind(accounts)?.len();
        let (mut steps, mut noticed) =
            (vec!["stop qmail-send, after its running deliveries".into()], Vec::new());
        match record.phase {
            Phase::Adopted if waiting == 0 => return Ok("This site is adopted already.\n".into()),
            Phase::Preparing => {
                steps.extend(record.plan.steps());
                noticed
                    .extend(WHO_NOTICES.map(String::from).into_iter().chain(record.plan.oddities(accounts)));
            }
            _ => noticed.push(WHO_NOTICES[0].into()),
        }
        steps.push(format!("move the messages in qmail's queue, now {waiting}"));
        steps.push(restart_of(record, accounts).to_string());
        let list = |lines: Vec<String>| lines.iter().map(|line| format!("  - {line}\n")).collect::<String>();
        Ok(format!("Adoption will:\n{}Who would notice:\n{}", list(steps), list(noticed)))
    }

    pub fn run(self, _: &Turn) -> Result<()> {
        let Self { mut record, accounts, queue } = self;
        if record.phase == Phase::Preparing {
            record.save(Phase::Preparing)?;
            record.plan.prepare(&accounts)?;
        }
        if record.phase != Phase::Adopted || !queue::left_behind(&accounts)?.is_empty() {
            let is_first_time = record.phase != Phase::Adopted;
            let stopped = begin(&mut record, Phase::Adopting, &accounts)?.stop(&accounts)?;
            if is_first_time {
                record.plan.write_policies()?;
            }
            programs::install(&record.plan.programs)?;
            let writer = programs::kept_queue_program(&record.plan.programs);
            let moved = move_all(writer, || import::all(&queue, &accounts))?;
            println!("Messages moved to NextMail's queue: {}.", moved.count);
            record.save(Phase::Adopted)?;
            drop(stopped);
        }
        files::remove([layout::HANDOVER_MARK.into()])?;
        if let Some(restart) = record.restart.take() {
            let left_to_do = restart.start(&accounts)?;
            record.save(Phase::Adopted)?;
            println!("`nextmail adopt --revert` goes back, and `--commit` ends that option.");
            println!("{}", left_to_do.as_deref().unwrap_or("NextMail has taken over."));
        }
        Ok(())
    }
}

/// An interrupted run knows better than what is left of the service that it stopped.
fn restart_of(record: &Record, accounts: &Accounts) -> Restart {
    match (record.restart.clone(), Restart::find(accounts)) {
        (Some(Restart::ByHand(_)), found @ (Restart::Service(_) | Restart::Command { .. }))
        | (None, found) => found,
        (Some(recorded), _) => recorded,
    }
}

/// Notes how `qmail-send` runs, and keeps NextMail from starting.
fn begin(record: &mut Record, phase: Phase, accounts: &Accounts) -> Result<Restart> {
    let restart = restart_of(record, accounts);
    record.restart = Some(restart.clone());
    record.save(phase)?;
    files::write(Path::new(layout::HANDOVER_MARK), b"", 0o644)?;
    Ok(restart)
}

/// `writer` is the `qmail-queue` that has been replaced. One that was only just starting can escape
/// a look at the processes, so this goes on until a pass finds nothing to move.
fn move_all(writer: Option<Identity>, pass: impl Fn() -> Result<Moved>) -> Result<Moved> {
    let mut total = Moved::default();
    loop {
        processes::wait_for(|| {
            let running = processes::running(writer);
            let what = || {
                format!("mail that is still coming in to qmail-queue (pid {})", processes::numbers(&running))
            };
            Ok((!running.is_empty()).then(what))
        })?;
        let moved =
            pass().context("the queue is half moved, and delivery is stopped; mend this, and run again")?;
        total.count += moved.count;
        total.held += moved.held;
        if moved.count == 0 && moved.put_off == 0 && processes::running(writer).is_empty() {
            moved.damaged.iter().for_each(|entry| eprintln!("warning: {entry}; it is left in place"));
            return Ok(total);
        }
    }
}

fn adopted() -> Result<Record> {
    Record::load()?.context("this site has not been adopted, or its adoption has been committed")
}

pub fn revert(_: &Turn) -> Result<()> {
    let mut record = adopted()?;
    ensure!(record.phase != Phase::Committing, UNFINISHED_COMMIT);
    let accounts = accounts::find()?;
    if !matches!(record.phase, Phase::Preparing | Phase::Reverted) {
        let (queue, routing) = (OldQueue::open()?, queue::routing()?);
        // Until no message is in both queues, this is still an adoption that was interrupted.
        if record.phase == Phase::Adopting {
            let _stopped = begin(&mut record, Phase::Adopting, &accounts)?.stop(&accounts)?;
            import::remove_imported(&queue, &accounts)?;
        }
        let restart = begin(&mut record, Phase::Reverting, &accounts)?;
        programs::restore_intake(&record.plan.programs)?;
        record.plan.remove_policies()?;
        let stopped = restart.stop(&accounts)?;
        export::recover_journal(&accounts)?;
        let writer = programs::retired_queue_program(&record.plan.programs);
        let moved = move_all(writer, || export::all(&queue, &accounts, &routing))?;
        println!("Messages moved to qmail's queue: {}.", moved.count);
        if moved.held > 0 {
            println!(
                "Of those, {} were held. qmail has no hold, so they are due in ten years; SIGALRM \
                 (`svc -a`) sends them at once.",
                moved.held
            );
        }
        export::tidy(&accounts)?;
        record.save(Phase::Reverted)?;
        drop(stopped);
    }
    record.save(Phase::Reverted)?;
    programs::restore_rest(&record.plan.programs)?;
    record.plan.remove_additions()?;
    let left_to_do =
        record.restart.take().map_or(Ok(None), |restart| restart.for_qmail().start(&accounts))?;
    files::remove([layout::in_bin("nextmail")])?;
    record.remove()?;
    println!("qmail is back.");
    left_to_do.inspect(|words| println!("{words}"));
    Ok(())
}

pub fn commit(_: &Turn) -> Result<()> {
    let mut record = adopted()?;
    match record.phase {
        Phase::Reverting | Phase::Reverted => bail!(UNFINISHED_REVERT),
        Phase::Committing => {}
        Phase::Adopted if record.restart.is_none() => {
            let left = queue::left_behind(&accounts::find()?)?;
            ensure!(
                left.is_empty(),
                "qmail's queue still has messages ({}, such as {}); `nextmail adopt` moves them or says why not",
                left.len(),
                left[0].display()
            );
        }
        _ => bail!("adoption was interrupted; finish it with `nextmail adopt`"),
    }
    record.save(Phase::Committing)?;
    programs::discard()?;
    OldQueue::delete()?;
    nextmail_install::write_manual()?;
    record.remove()?;
    println!("qmail's programs and queue are deleted. There is no way back now.");
    Ok(())
}
