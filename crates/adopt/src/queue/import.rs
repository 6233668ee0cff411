//! From qmail's queue to ours: the progress, then the message, and only then the removal.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use nextmail_control::{Accounts, layout};
use nextmail_directory::Routing;
use nextmail_install::as_user;
use nextmail_mail::{Address, Envelope, MessageId, Order, Origin, Outcome, Route, Verdict};
use nextmail_queue::{Channel, Deposit, Event, Queue};
use nextmail_system::{clock, disk};
use serde::{Deserialize, Serialize};

use super::layout::accepted;
use super::{BATCH, HOLD_SECONDS, Moved, OldQueue, Sealed, records};
use crate::files;

/// Of a list of recipients or an owed bounce: room for a million addresses.
const MOST_FILE_BYTES: u64 = 64 << 20;

const MICROSECONDS: u64 = 1_000_000;

#[derive(Serialize, Deserialize)]
struct Arrival {
    old_id: u64,
    id: MessageId,
    born: u64,
    uid: u32,
    envelope: Envelope,
}

/// What qmail's queue says of one message.
#[derive(Default)]
struct OldEntry {
    born: u64,
    uid: Option<u32>,
    envelope: Envelope,
    events: Vec<Event>,
    due: Option<u64>,
}

/// One pass over qmail's queue.
pub fn all(old: &OldQueue, accounts: &Accounts) -> Result<Moved> {
    let (routing, mut total) = (super::routing()?, Moved::default());
    for ids in waiting(accounts)?.chunks(BATCH) {
        let (arrivals, mut done, found) =
            as_user(accounts.qmails, || record_progress(old, ids, &routing, accounts))?;
        done.extend(as_user(accounts.qmailq, || {
            let deposit = |arrival: Arrival| {
                let old_id = arrival.old_id;
                deposit(old, arrival)
                    .map(|()| old_id)
                    .with_context(|| format!("cannot move message {old_id}"))
            };
            arrivals.open()?.into_iter().map(deposit).collect::<Result<Vec<_>>>()
        })?);
        remove(old, &done, accounts)?;
        total.count += done.len();
        total.put_off += found.put_off;
        total.damaged.extend(found.damaged);
    }
    Ok(total)
}

/// Removes from qmail's queue what an interrupted pass left in both.
pub fn remove_imported(old: &OldQueue, accounts: &Accounts) -> Result<()> {
    let (routing, queue) = (super::routing()?, Queue::at(layout::QUEUE));
    let imported = as_user(accounts.qmails, || {
        let is_imported = |&old_id: &u64| {
            let found =
                OldEntry::read(old, old_id, &routing).and_then(|entry| new_id(&queue, old, old_id, &entry));
            found.is_ok_and(|(_, is_there)| is_there)
        };
        Ok(accepted()?.into_keys().filter(is_imported).collect::<Vec<_>>())
    })?;
    remove(old, &imported, accounts)
}

fn waiting(accounts: &Accounts) -> Result<Vec<u64>> {
    as_user(accounts.qmails, || Ok(accepted()?.into_keys().collect()))
}

/// Returns the messages to deposit, and those that only need removing.
fn record_progress(
    old: &OldQueue,
    ids: &[u64],
    routing: &Routing,
    accounts: &Accounts,
) -> Result<(Sealed<Vec<Arrival>>, Vec<u64>, Moved)> {
    let queue = Queue::at(layout::QUEUE);
    let (mut arrivals, mut done, mut found) = (Vec::<Arrival>::new(), Vec::new(), Moved::default());
    for &old_id in ids {
        let read = OldEntry::read(old, old_id, routing);
        match read.and_then(|entry| Ok((new_id(&queue, old, old_id, &entry)?, entry))) {
            Err(error) => found.damaged.push(format!("message {old_id} is damaged: {error:#}")),
            Ok(((_, is_there), entry)) if is_there || entry.envelope.recipients.is_empty() => {
                done.push(old_id)
            }
            Ok(((id, _), _)) if arrivals.iter().any(|other| other.id == id) => found.put_off += 1,
            Ok(((id, _), OldEntry { born, uid, envelope, events, due })) => {
                queue.forget(id);
                if !events.is_empty() {
                    queue.record(id, &events, due)?.sync_all()?;
                }
                // qmail forgets the caller once it has routed a message, so assume the least trusted.
                arrivals.push(Arrival {
                    old_id,
                    id,
                    born,
                    uid: uid.unwrap_or(accounts.qmaild.uid),
                    envelope,
                });
            }
        }
    }
    queue.sync_progress()?;
    Ok((Sealed::new(&arrivals)?, done, found))
}

/// The id is a time within the second of birth, like any other. Two messages can lead to the same
/// one, so the content decides whether this message is there already.
fn new_id(queue: &Queue, old: &OldQueue, old_id: u64, entry: &OldEntry) -> Result<(MessageId, bool)> {
    let mut id = MessageId(entry.born * MICROSECONDS + old_id % MICROSECONDS);
    while files::is_present(queue.message_path(id)) {
        if let Ok(Some((there, _))) = queue.load(id)
            && (there.born, &there.envelope.sender) == (entry.born, &entry.envelope.sender)
            && have_same_bytes(queue.content(&there)?, open(&old.path("mess", old_id))?)?
        {
            return Ok((id, true));
        }
        id.0 += 1;
    }
    Ok((id, false))
}

fn have_same_bytes(one: impl Read, other: impl Read) -> io::Result<bool> {
    let (mut one, mut other) = (BufReader::new(one), BufReader::new(other));
    loop {
        let (these, those) = (one.fill_buf()?, other.fill_buf()?);
        let length = these.len().min(those.len());
        if length == 0 || these[..length] != those[..length] {
            return Ok(these.is_empty() && those.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}

fn deposit(old: &OldQueue, Arrival { old_id, id, born, uid, envelope }: Arrival) -> Result<()> {
    let queue = Path::new(layout::QUEUE);
    // The draft of a run that was killed.
    files::remove([queue.join("tmp").join(id.to_string())])?;
    let mut deposit = Deposit::begin_as(queue, id, born)?;
    let mut content = BufReader::with_capacity(64 << 10, open(&old.path("mess", old_id))?);
    while let bytes @ [_, ..] = content.fill_buf()? {
        deposit.write(bytes)?;
        let length = bytes.len();
        content.consume(length);
    }
    Ok(deposit.commit(uid, Origin::Local, envelope)?)
}

/// What gives a message its new id goes last, so that a second run finds the same one.
fn remove(old: &OldQueue, ids: &[u64], accounts: &Accounts) -> Result<()> {
    let remove = |name: &str| files::remove(ids.iter().map(|&id| old.path(name, id)));
    let channels = old.channels.iter().map(|(name, _)| name.as_str());
    as_user(accounts.qmails, || channels.chain(["bounce", "info"]).try_for_each(remove))?;
    as_user(accounts.qmailq, || ["intd", "todo", "mess"].into_iter().try_for_each(remove))
}

fn open(path: &Path) -> Result<File> {
    let file = disk::open_without_waiting(path).with_context(|| path.display().to_string())?;
    ensure!(file.metadata()?.is_file(), "{} is not a file", path.display());
    Ok(file)
}

/// Gives `parse` the file's content and time, if it exists.
pub(super) fn read_part(path: &Path, parse: impl FnOnce(&[u8], u64) -> Result<()>) -> Result<bool> {
    if !files::is_present(path) {
        return Ok(false);
    }
    let (file, mut bytes) = (open(path)?, Vec::new());
    let read = || {
        let time = file.metadata()?.mtime().clamp(0, u32::MAX.into()).cast_unsigned();
        let size = (&file).take(MOST_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(size as u64 <= MOST_FILE_BYTES, "it is over the limit of {MOST_FILE_BYTES} bytes");
        parse(&bytes, time)
    };
    read().map(|()| true).with_context(|| path.display().to_string())
}

impl OldEntry {
    fn read(old: &OldQueue, id: u64, routing: &Routing) -> Result<Self> {
        // A disk that cannot give the content must not stop the other messages later.
        let content = old.path("mess", id);
        io::copy(&mut open(&content)?, &mut io::sink()).with_context(|| content.display().to_string())?;
        let mut entry = Self::default();
        if read_part(&old.path("todo", id), |file, time| entry.take_envelope(file, "upFT", time))? {
            return Ok(entry);
        }
        let has_info = read_part(&old.path("info", id), |file, time| entry.take_envelope(file, "F", time))?;
        ensure!(has_info, "{} is missing", old.path("info", id).display());

        let mut finished = Vec::new();
        for (name, channel) in &old.channels {
            read_part(&old.path(name, id), |file, time| {
                let recipients = records::parse(file, "TD")?;
                ensure!(!recipients.is_empty(), "it is empty, so its recipients are lost");
                for &(letter, address) in &recipients {
                    let route = if *channel == Channel::Local { Route::Local } else { Route::Remote };
                    let route = route(Address::new(address));
                    let index = entry.add(without_prepend(&route, routing), route.clone());
                    finished.extend((letter == b'D').then_some((index, route)));
                }
                if recipients.iter().any(|(letter, _)| *letter == b'T') {
                    entry.set_due(*channel, time);
                }
                Ok(())
            })?;
        }
        let mut failures = Vec::new();
        read_part(&old.path("bounce", id), |file, _| {
            records::parse_bounce(file).map(|read| failures = read)
        })?;
        entry.settle(&finished, failures, routing);
        Ok(entry)
    }

    fn take_envelope(&mut self, file: &[u8], letters: &str, time: u64) -> Result<()> {
        let records = records::parse(file, letters)?;
        let values =
            |wanted| records.iter().filter(move |(letter, _)| *letter == wanted).map(|(_, value)| *value);
        let sender = Address::new(values(b'F').next().context("it names no sender")?);
        self.envelope = Envelope::new(sender, values(b'T').map(Address::new));
        self.uid = values(b'u').find_map(|digits| digits.to_str().ok()?.parse().ok());
        self.born = time;
        Ok(())
    }

    fn add(&mut self, address: Address, route: Route) -> usize {
        let index = self.envelope.recipients.len();
        self.envelope.recipients.push(nextmail_mail::Recipient { address, ..Default::default() });
        self.events.push(Event::Routed(index, route));
        index
    }

    fn set_due(&mut self, channel: Channel, time: u64) {
        if time > clock::now() + HOLD_SECONDS / 2 {
            return self.events.push(Event::Ordered(Order::Hold));
        }
        self.events.push(Event::Due(channel, time));
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    /// qmail marks a recipient as done whether it was delivered or failed; the owed bounce tells which.
    /// It removes a list once all in it are done, so a failure may have no recipient left.
    fn settle(
        &mut self,
        finished: &[(usize, Route)],
        failures: Vec<(Address, bstr::BString)>,
        routing: &Routing,
    ) {
        let mut by_address: HashMap<Address, Vec<usize>> = HashMap::new();
        for (index, _) in finished {
            by_address.entry(self.envelope.recipients[*index].address.clone()).or_default().push(*index);
        }
        for (address, reason) in failures {
            // qmail leaves on the prepend of a virtualdomains line for one address.
            let bare = without_prepend(&Route::Local(address.clone()), routing);
            let known = [&address, &bare].into_iter().find_map(|address| by_address.get_mut(address)?.pop());
            let index = known.unwrap_or_else(|| self.add(address.clone(), routing.route(&address)));
            self.events.push(Event::Attempted(index, Outcome::new(Verdict::Failure, reason)));
        }
        for index in by_address.into_values().flatten() {
            self.events
                .push(Event::Attempted(index, Outcome::new(Verdict::Success, "Delivered by qmail.\n")));
        }
    }
}

/// The address as its sender wrote it: the one that `virtualdomains` turns into this route.
fn without_prepend(route: &Route, routing: &Routing) -> Address {
    let routed = route.address();
    let tails = routed.local().find_iter("-").map(|dash| Address::new(&routed.as_bytes()[dash + 1..]));
    tails.into_iter().find(|tail| routing.route(tail) == *route).unwrap_or_else(|| routed.clone())
}
