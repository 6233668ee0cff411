//! What follows an attempt: saving progress, sending the notice that is owed, and leaving the queue.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use nextmail_bounce::Notice;
use nextmail_control::layout;
use nextmail_ipc::{Link, Pool, submit};
use nextmail_mail::{MessageId, Origin};
use nextmail_oneshot::SitePrograms;
use nextmail_queue::Event;
use nextmail_system::{clock, disk, log};

use crate::Manager;
use crate::chores::Chores;
use crate::message::{Message, State};

const SAVE_BATCH: usize = 128;
const SAVE_RETRY: Duration = Duration::from_secs(1);
const NOTICE_RETRY_SECONDS: u64 = 30;

#[derive(Default)]
pub struct Settling {
    to_save: Chores,
    to_notify: Chores,
}

impl Settling {
    pub fn wait_until_idle(&self) {
        self.to_notify.wait_until_idle();
        self.to_save.wait_until_idle();
    }
}

fn notice_owed(state: &State) -> Option<Notice<'_>> {
    let (entry, statuses) = (&state.entry, state.progress.recipients());
    let notice = Notice::owed(
        entry.id,
        entry.born,
        &entry.envelope,
        statuses.iter().map(|status| status.last.as_ref()),
    );
    notice.filter(|_| !state.progress.deleted)
}

impl Manager {
    /// Decides what happens next to a message whose state has changed.
    pub(crate) fn review(&self, message: &Arc<Message>, state: &mut State) {
        if state.is_idle() && (state.progress.is_settled() || state.progress.deleted) {
            state.closing = true;
            if notice_owed(state).is_none() {
                state.unsaved = Vec::new();
                return self.leave(message.id);
            }
            self.settling.to_notify.push(message, true);
        } else {
            self.schedule.set_due(message.id, state.next_due());
        }
        let is_urgent = state.is_idle() && !state.closing;
        let is_worth_saving = || state.unsaved.iter().any(|event| !matches!(event, Event::Routed(..)));
        if is_urgent && !state.unsaved.is_empty() || !state.awaits_saving && is_worth_saving() {
            state.awaits_saving = true;
            self.settling.to_save.push(message, is_urgent);
        }
    }

    pub(crate) fn leave(&self, id: MessageId) {
        self.schedule.mark_leaving(id);
        self.feed.finished(id);
    }

    pub(crate) fn save_progress(&self) {
        loop {
            let batch = self.settling.to_save.take(SAVE_BATCH);
            let mut files = Vec::new();
            let mut failure = None;
            for message in &batch {
                match self.append_unsaved(&mut message.loaded()) {
                    Ok(to_sync) => files.extend(to_sync),
                    // It stays in memory, so nothing is repeated while we run.
                    Err(error) => {
                        failure = Some(error);
                        self.settling.to_save.push(message, false);
                    }
                }
            }
            if !files.is_empty() {
                files.iter().for_each(disk::start_writing);
                let synced =
                    files.iter().try_for_each(File::sync_data).and_then(|()| self.queue.sync_progress());
                failure = failure.or(synced.err());
            }
            if let Some(error) = failure {
                log::alert(format_args!("cannot record progress: {error}"));
                thread::sleep(SAVE_RETRY);
            }
        }
    }

    /// Returns the file if it must be synced.
    fn append_unsaved(&self, state: &mut State) -> io::Result<Option<File>> {
        let mut to_sync = None;
        if !state.unsaved.is_empty() {
            let due = state.next_due().filter(|_| state.is_idle());
            let file = self.queue.record(state.entry.id, &state.unsaved, due)?;
            to_sync = std::mem::take(&mut state.unsaved).iter().any(Event::must_be_durable).then_some(file);
        }
        state.awaits_saving = false;
        Ok(to_sync)
    }

    pub(crate) fn send_notices(&self) {
        let links = Pool::default();
        loop {
            for message in self.settling.to_notify.take(1) {
                let sent = self.send_notice(&message, &links);
                let mut state = message.loaded();
                if let Err(error) = sent {
                    log::warning(format_args!(
                        "cannot queue the bounce of msg {}; will try again: {error}",
                        message.id
                    ));
                    state.closing = false;
                    self.schedule.set_due(message.id, Some(clock::now() + NOTICE_RETRY_SECONDS));
                } else {
                    state.unsaved = Vec::new();
                    self.leave(message.id);
                }
            }
        }
    }

    fn send_notice(&self, message: &Message, links: &Pool) -> io::Result<()> {
        let composed = {
            let state = message.loaded();
            let Some(notice) = notice_owed(&state) else { return Ok(()) };
            match notice.compose(&self.settings.bounces, self.queue.content(&state.entry)?) {
                // The sender must hear of a message that rotted on disk, though it cannot be returned.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    notice.compose(&self.settings.bounces, io::empty())
                }
                composed => composed,
            }?
        };
        let Some((envelope, text)) = composed else {
            self.log.discarded_bounce(message.id);
            return Ok(());
        };
        let socket = if SitePrograms::filter_the_queue() {
            layout::BOUNCE_RUNNER_SOCKET
        } else {
            layout::SUBMIT_SOCKET
        };
        let connect = || Link::connect(socket, submit::TIMEOUT);
        let receipt =
            links.exchange((), connect, |link| submit::send(link, &Origin::Bounce, &envelope, &text[..]))?;
        self.log.bounced(message.id, receipt.map_err(io::Error::other)?.id);
        Ok(())
    }
}
