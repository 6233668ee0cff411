//! Asking `directoryd` about recipients, and remembering good news for a moment.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use nextmail_control::layout;
use nextmail_ipc::directory::{Answer, Presence, Request, Standing};
use nextmail_ipc::{AsyncLink, Link, Pool};
use nextmail_mail::Address;
use nextmail_system::watch::DirectoryWatch;
use parking_lot::{Mutex, MutexGuard};

/// Longer than the directory waits for an owner's worker.
const DEADLINE: Duration = Duration::from_secs(15);

/// Everything is forgotten this often, and whenever `nextmail` makes a change.
const REMEMBERED_FOR: Duration = Duration::from_secs(1);
const MOST_REMEMBERED: usize = 2000;

/// A mailbox with less room could fill while it is remembered.
const AMPLE_ROOM: u64 = 256 << 20;

pub struct Directory {
    links: Pool<AsyncLink>,
    changes: DirectoryWatch,
    memory: Mutex<Memory>,
}

struct Memory {
    since: Instant,
    standings: HashMap<Address, Standing>,
}

impl Default for Directory {
    fn default() -> Self {
        let memory = Mutex::new(Memory { since: Instant::now(), standings: HashMap::new() });
        Self { links: Pool::default(), changes: DirectoryWatch::new(Path::new(layout::RUN)), memory }
    }
}

impl Directory {
    pub async fn standing(&self, address: &Address) -> Answer<Standing> {
        let (known, asked) = {
            let memory = self.memory();
            (memory.standings.get(address).cloned(), memory.since)
        };
        if let Some(standing) = known {
            return Ok(standing);
        }
        let answer =
            tokio::time::timeout(DEADLINE, self.ask(address)).await.unwrap_or_else(|late| Err(late.into()));
        let standing = answer.map_err(|error| format!("the directory does not answer: {error}"))??;
        let mut memory = self.memory.lock();
        if is_good_news(&standing) && memory.since == asked && memory.standings.len() < MOST_REMEMBERED {
            memory.standings.insert(address.clone(), standing.clone());
        }
        Ok(standing)
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        let mut memory = self.memory.lock();
        if self.changes.may_have_changed() || memory.since.elapsed() > REMEMBERED_FOR {
            memory.standings.clear();
            memory.since = Instant::now();
        }
        memory
    }

    async fn ask(&self, address: &Address) -> io::Result<Answer<Standing>> {
        let request = Request::Recipient(address.clone());
        let mut idle = self.links.take_open(&());
        let mut may_repeat = true;
        loop {
            let mut link = match idle.take() {
                Some(link) => link,
                None => AsyncLink::connect(layout::DIRECTORY_SOCKET).await?,
            };
            match link.ask(&request).await {
                Err(error) if Link::is_closed(&error) && std::mem::take(&mut may_repeat) => {}
                answer => return answer.inspect(|_| self.links.put((), link)),
            }
        }
    }
}

/// A stale refusal would bounce mail. `u64::MAX` is the room under a quota that counts only messages.
fn is_good_news(standing: &Standing) -> bool {
    matches!(standing.presence, Some(Ok(Presence::Exists { room })) if room.is_none_or(|room| (AMPLE_ROOM..u64::MAX).contains(&room)))
}
