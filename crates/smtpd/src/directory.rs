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
use parking_lot::Mutex;

use crate::SmtpdSettings;
use crate::local_routing::LocalRouting;

/// Longer than the directory waits for an owner's worker.
const DEADLINE: Duration = Duration::from_secs(15);

/// Everything is forgotten this often, and whenever `nextmail` makes a change.
const REMEMBERED_FOR: Duration = Duration::from_secs(1);
const MOST_REMEMBERED: usize = 2000;

/// A mailbox with less room could fill while it is remembered.
const AMPLE_ROOM: u64 = 256 << 20;

pub struct Directory {
    links: Pool<AsyncLink>,
    way: Way,
}

enum Way {
    Daemon { changes: DirectoryWatch, memory: Mutex<Memory> },
    OneShot { may_ask: bool, routing: LocalRouting },
}

struct Memory {
    since: Instant,
    standings: HashMap<Address, Standing>,
}

impl Directory {
    pub fn for_daemon() -> Self {
        let memory = Mutex::new(Memory { since: Instant::now(), standings: HashMap::new() });
        let changes = DirectoryWatch::new(Path::new(layout::RUN));
        Self { links: Pool::default(), way: Way::Daemon { changes, memory } }
    }

    /// It remembers nothing, and does without `directoryd` if that is stopped or would not answer.
    pub fn for_one_shot(may_ask: bool) -> Self {
        Self { links: Pool::default(), way: Way::OneShot { may_ask, routing: LocalRouting::default() } }
    }

    pub async fn standing(&self, settings: &SmtpdSettings, address: &Address) -> Answer<Standing> {
        use io::ErrorKind::{ConnectionRefused, NotFound, PermissionDenied};
        let silent = |error| format!("the directory does not answer: {error}");
        let (changes, memory) = match &self.way {
            Way::Daemon { changes, memory } => (changes, memory),
            Way::OneShot { may_ask: false, routing } => return routing.standing(settings, address),
            Way::OneShot { routing, .. } => {
                return match self.ask_in_time(address).await {
                    Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | PermissionDenied) => {
                        routing.standing(settings, address)
                    }
                    answer => answer.map_err(silent)?,
                };
            }
        };
        let asked = {
            let mut memory = memory.lock();
            if changes.may_have_changed() || memory.since.elapsed() > REMEMBERED_FOR {
                memory.standings.clear();
                memory.since = Instant::now();
            }
            if let Some(standing) = memory.standings.get(address) {
                return Ok(standing.clone());
            }
            memory.since
        };
        let standing = self.ask_in_time(address).await.map_err(silent)??;
        let mut memory = memory.lock();
        if is_good_news(&standing) && memory.since == asked && memory.standings.len() < MOST_REMEMBERED {
            memory.standings.insert(address.clone(), standing.clone());
        }
        Ok(standing)
    }

    async fn ask_in_time(&self, address: &Address) -> io::Result<Answer<Standing>> {
        tokio::time::timeout(DEADLINE, self.ask(address)).await?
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
