//! From our queue to qmail's. A message's number there is the inode of its copy, which keeps a second
//! name until the message has left ours. So a second run finds the same number.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use nextmail_control::{Accounts, layout};
use nextmail_directory::Routing;
use nextmail_install::as_user;
use nextmail_mail::{MessageId, Verdict};
use nextmail_queue::{Channel, Entry, Progress, Queue, Writer};
use nextmail_system::clock;

use super::{BATCH, HOLD_SECONDS, Moved, OldQueue, records};
use crate::files;

const JOURNAL: &str = "queue/journal";
const COPY_PREFIX: &str = "nextmail.";

/// Afterwards every waiting message is a whole file, and the journal is gone.
pub fn recover_journal(accounts: &Accounts) -> Result<()> {
    as_user(accounts.qmailq, || {
        if files::is_present(JOURNAL) {
            Writer::open(Path::new(layout::QUEUE)).context("cannot recover the queue's journal")?;
        }
        files::remove([JOURNAL.into()])
    })
}

/// One pass over our queue.
pub fn all(old: &OldQueue, accounts: &Accounts, routing: &Routing) -> Result<Moved> {
    let (queue, mut total) = (Queue::at(layout::QUEUE), Moved::default());
    for ids in as_user(accounts.qmails, || Ok(queue.ids()?))?.chunks(BATCH) {
        let (wanted, mut done, damaged) = as_user(accounts.qmails, || Ok(sort(&queue, ids)))?;
        let copies: Vec<(MessageId, u64)> = as_user(accounts.qmailq, || {
            let copy = |&(id, size)| {
                let number =
                    copy(&queue, old, id, size).with_context(|| format!("cannot move message {id}"))?;
                Ok((id, number))
            };
            let copies = wanted.iter().map(copy).collect::<Result<Vec<_>>>()?;
            let names = copies.iter().flat_map(|&(id, number)| [copy_path(id), old.path("mess", number)]);
            files::sync_names(&names.collect::<Vec<_>>()).map(|()| copies)
        })?;
        total.held += as_user(accounts.qmails, || write_envelopes(&queue, old, &copies, routing))?;
        done.extend(copies.iter().map(|(id, _)| id));
        as_user(accounts.qmailq, || files::remove(done.iter().map(|&id| queue.message_path(id))))?;
        total.count += copies.len();
        total.damaged.extend(damaged);
    }
    Ok(total)
}

/// Removes what belonged to the messages that have moved.
pub fn tidy(accounts: &Accounts) -> Result<()> {
    let queue = Queue::at(layout::QUEUE);
    as_user(accounts.qmailq, || {
        let scratch = files::listing(OldQueue::scratch("")).into_iter();
        files::remove(scratch.filter(|path| files::name_of(path).starts_with(COPY_PREFIX)))
    })?;
    as_user(accounts.qmails, || {
        let moved =
            queue.ids_with_progress()?.into_iter().filter(|&id| !files::is_present(queue.message_path(id)));
        moved.for_each(|id| queue.forget(id));
        Ok(())
    })
}

/// The sound messages with their sizes, those that the admin deleted, and what is wrong with the rest.
fn sort(queue: &Queue, ids: &[MessageId]) -> (Vec<(MessageId, u64)>, Vec<MessageId>, Vec<String>) {
    let (mut sound, mut deleted, mut damaged) = (Vec::new(), Vec::new(), Vec::new());
    for &id in ids {
        let verify = || {
            let (entry, _) = queue.load(id)?.ok_or(io::ErrorKind::NotFound)?;
            io::copy(&mut queue.content(&entry)?, &mut io::sink())
        };
        match verify() {
            _ if queue.is_deleted(id) => deleted.push(id),
            Ok(size) => sound.push((id, size)),
            Err(error) => damaged.push(format!("{} is damaged: {error}", queue.message_path(id).display())),
        }
    }
    (sound, deleted, damaged)
}

fn copy_path(id: MessageId) -> PathBuf {
    OldQueue::scratch(&format!("{COPY_PREFIX}{id}"))
}

/// Returns the message's number. Its content is the start of its file.
fn copy(queue: &Queue, old: &OldQueue, id: MessageId, size: u64) -> Result<u64> {
    // An earlier copy is written over, and so keeps its inode.
    let mut copy =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(copy_path(id))?;
    io::copy(&mut io::Read::take(File::open(queue.message_path(id))?, size), &mut copy)?;
    copy.set_permissions(fs::Permissions::from_mode(0o644))?;
    copy.sync_all()?;
    let number = copy.metadata()?.ino();
    let content = old.path("mess", number);
    if !files::is_same_file(copy_path(id), &content) {
        // In a queue that was copied or restored, another message may have this inode for a name.
        if files::is_present(&content) {
            fs::rename(copy_path(id), copy_path(id).with_added_extension(number.to_string()))?;
            return self::copy(queue, old, id, size);
        }
        fs::hard_link(copy_path(id), content)?;
    }
    Ok(number)
}

/// Returns how many of the messages were held.
fn write_envelopes(
    queue: &Queue,
    old: &OldQueue,
    copies: &[(MessageId, u64)],
    routing: &Routing,
) -> Result<usize> {
    let (mut written, mut held) = (Vec::new(), 0);
    for &(id, number) in copies {
        let (entry, progress) = queue.load(id)?.with_context(|| format!("message {id} has vanished"))?;
        for (name, content, time) in parts(&entry, &progress, routing) {
            let path = old.path(name, number);
            write(&path, &content, time).with_context(|| format!("cannot write {}", path.display()))?;
            written.push(path);
        }
        held += usize::from(progress.held);
    }
    files::sync_names(&written).map(|()| held)
}

/// Each file's directory, content and time. Recipients that have not been routed are routed here,
/// because qmail would date a message in `todo` from the day that it found it.
fn parts(entry: &Entry, progress: &Progress, routing: &Routing) -> [(&'static str, Vec<u8>, u64); 4] {
    let (mut lists, mut bounce, now) = ([Vec::new(), Vec::new()], Vec::new(), clock::now());
    for (recipient, status) in entry.envelope.recipients.iter().zip(progress.recipients()) {
        let route = status.route.clone().unwrap_or_else(|| routing.route(&recipient.address));
        let letter = if status.is_pending() { b'T' } else { b'D' };
        lists[usize::from(route.is_remote())].extend(records::record(letter, route.address()));
        let failure = status.last.as_ref().filter(|outcome| outcome.verdict == Verdict::Failure);
        if let Some(outcome) = failure.filter(|_| recipient.wants_failure_notice()) {
            bounce.extend(records::bounce_paragraph(&recipient.address, &outcome.text));
        }
    }
    let due = |channel| match progress.due(channel) {
        _ if progress.held => now + HOLD_SECONDS,
        due => due.filter(|&due| due > 0).unwrap_or(now),
    };
    let [local, remote] = lists;
    [
        ("local", local, due(Channel::Local)),
        ("remote", remote, due(Channel::Remote)),
        ("bounce", bounce, now),
        ("info", records::record(b'F', &entry.envelope.sender), entry.born),
    ]
}

/// With no content, makes sure that there is no file: an earlier message may have had the number.
fn write(path: &Path, content: &[u8], time: u64) -> io::Result<()> {
    if content.is_empty() {
        return files::if_present(fs::remove_file(path)).map(drop);
    }
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.write_all(content)?;
    file.set_modified(UNIX_EPOCH + Duration::from_secs(time))?;
    file.sync_all()
}
