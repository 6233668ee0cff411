//! The owners' delivery workers: started on demand, a few for each owner, and gone when idle.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use nextmail_ipc::Link;
use nextmail_ipc::mailbox::{Mailbox, NewConnection, Permit, PermitKey, WantRunner, WorkerId};
use nextmail_ipc::spawn::{Role, Spawn};
use nextmail_system::Ids;
use parking_lot::Mutex;

/// Workers for each owner. A mailbox always goes to the same one, which so sees all its deliveries.
const SHARDS: u32 = 4;

/// Workers for all owners together.
const MOST_WORKERS: usize = 2048;

/// An owner can stop its own worker, which must then hold up nobody else.
const WORKER_WAIT: Duration = Duration::from_secs(2);

pub struct Workers {
    key: PermitKey,
    shared: Arc<Shared>,
}

struct Shared {
    supervisor: Mutex<Link>,
    running: Mutex<HashMap<WorkerId, Arc<Mutex<Link>>>>,
}

impl Workers {
    pub fn new(supervisor: UnixStream) -> io::Result<Self> {
        let shared = Shared { supervisor: Mutex::new(Link::new(supervisor)), running: Mutex::default() };
        Ok(Self { key: PermitKey::generate()?, shared: shared.into() })
    }

    pub fn permit(&self, owner: Ids, mailbox: &Mailbox) -> Permit {
        let shard = (crc32fast::hash(mailbox.home()) % SHARDS) as u8;
        self.key.for_owner(owner).issue(WorkerId { owner, shard }, mailbox)
    }

    /// A new connection to a worker, which is started if it is not running.
    pub fn connect(&self, id: WorkerId) -> io::Result<UnixStream> {
        let (near, far) = UnixStream::pair()?;
        let offer = || {
            let worker = self.find_or_start(id)?;
            let mut link = worker.try_lock_for(WORKER_WAIT).ok_or(io::ErrorKind::TimedOut)?;
            let sent = link.send_with(&NewConnection(self.key.for_owner(id.owner)), far.as_fd());
            if sent.as_ref().is_err_and(Link::is_closed) {
                self.shared.forget(id, &worker);
            }
            sent
        };
        offer().or_else(|error| if Link::is_closed(&error) { offer() } else { Err(error) })?;
        Ok(near)
    }

    fn find_or_start(&self, id: WorkerId) -> io::Result<Arc<Mutex<Link>>> {
        let mut running = self.shared.running.lock();
        if let Some(worker) = running.get(&id) {
            return Ok(worker.clone());
        }
        if running.len() >= MOST_WORKERS || u32::from(id.shard) >= SHARDS {
            return Err(io::Error::other("too many delivery workers are running"));
        }
        let (near, far) = UnixStream::pair()?;
        near.set_write_timeout(Some(WORKER_WAIT))?;
        let requests = Link::new(near.try_clone()?).with_limit(0);
        let worker = Arc::new(Mutex::new(Link::new(near)));
        let (shared, watched) = (self.shared.clone(), worker.clone());
        thread::Builder::new().stack_size(64 << 10).spawn(move || {
            shared.start_runners(id.owner, requests);
            shared.forget(id, &watched);
        })?;
        self.shared.spawn(Role::LocalDeliver, id.owner, far.as_fd())?;
        running.insert(id, worker.clone());
        Ok(worker)
    }
}

impl Shared {
    fn spawn(&self, role: Role, owner: Ids, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.supervisor.lock().send_with(&Spawn { role, owner }, socket)
    }

    /// Until the worker exits. A worker gets runners for its own owner only.
    fn start_runners(&self, owner: Ids, mut requests: Link) {
        while let Ok((WantRunner, Some(socket))) = requests.receive_with()
            && self.spawn(Role::Runner, owner, socket.as_fd()).is_ok()
        {}
        let _ = requests.stream().shutdown(Shutdown::Both);
    }

    fn forget(&self, id: WorkerId, worker: &Arc<Mutex<Link>>) {
        let mut running = self.running.lock();
        if running.get(&id).is_some_and(|found| Arc::ptr_eq(found, worker)) {
            running.remove(&id);
        }
    }
}
