//! The connections to each host: how many there may be, and those that wait for another message.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;

use crate::connection::{Connection, Terms};

/// RFC 5321 §4.5.4.1 frowns on holding a server's slots, so this is short.
const KEPT_IDLE: Duration = Duration::from_secs(2);
const LONGEST_REUSE: Duration = Duration::from_secs(300);
const MOST_IDLE: usize = 512;

/// How long a job waits at a host that has all the connections it may. It holds one of the
/// manager's slots meanwhile, so it waits long only after the manager has moved it to that host's lane.
const SHORT_WAIT: Duration = Duration::from_secs(1);
const LONG_WAIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Hosts(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    turns: HashMap<(SocketAddr, usize), Arc<Semaphore>>,
    /// Hosts that have kept a job waiting in vain since they were last unused.
    slow: HashSet<SocketAddr>,
    /// Oldest first, each with the time from which it has been idle.
    idle: Vec<(Connection, Instant)>,
    closing: Vec<JoinHandle<()>>,
}

impl Hosts {
    /// Only the holder of a turn opens a connection, and only if none is idle; so `limit` holds for both.
    pub async fn turn(
        &self,
        address: SocketAddr,
        limit: usize,
        is_patient: bool,
    ) -> Option<OwnedSemaphorePermit> {
        let (turns, is_slow) = {
            let mut inner = self.0.lock();
            let turns =
                inner.turns.entry((address, limit)).or_insert_with(|| Semaphore::new(limit).into()).clone();
            (turns, inner.slow.contains(&address))
        };
        let wait = match (is_patient, is_slow) {
            (true, _) => LONG_WAIT,
            (false, false) => SHORT_WAIT,
            (false, true) => Duration::ZERO,
        };
        let turn = tokio::time::timeout(wait, turns.acquire_owned()).await.ok().and_then(Result::ok);
        if turn.is_none() {
            self.0.lock().slow.insert(address);
        }
        turn
    }

    pub fn has_idle(&self, address: SocketAddr) -> bool {
        self.0.lock().idle.iter().any(|(connection, _)| connection.address == address)
    }

    /// Only one that was opened on these terms. If a new one would be too many, another makes room.
    pub fn take_idle(
        &self,
        address: SocketAddr,
        terms: &Terms,
        turn: &OwnedSemaphorePermit,
    ) -> Option<Connection> {
        let mut inner = self.0.lock();
        let here =
            || inner.idle.iter().enumerate().filter(|(_, (connection, _))| connection.address == address);
        if let Some((newest, _)) = here().rfind(|(_, (connection, _))| connection.terms == *terms) {
            return Some(inner.idle.remove(newest).0);
        }
        let (spare, _) = here().nth_back(turn.semaphore().available_permits())?;
        let (connection, _) = inner.idle.remove(spare);
        inner.close(connection);
        None
    }

    pub fn keep(&self, connection: Connection) {
        let mut inner = self.0.lock();
        if connection.opened.elapsed() < LONGEST_REUSE && inner.idle.len() < MOST_IDLE {
            inner.idle.push((connection, Instant::now()));
        } else {
            inner.close(connection);
        }
    }

    /// Says QUIT, without waiting for the reply.
    pub fn close(&self, connection: Connection) {
        self.0.lock().close(connection);
    }

    pub async fn close_idle_connections(&self) {
        loop {
            tokio::time::sleep(KEPT_IDLE / 2).await;
            let mut inner = self.0.lock();
            let stale: Vec<_> = inner.idle.extract_if(.., |(_, since)| since.elapsed() > KEPT_IDLE).collect();
            stale.into_iter().for_each(|(connection, _)| inner.close(connection));
            inner.turns.retain(|_, turns| Arc::strong_count(turns) > 1);
            let in_use: HashSet<_> = inner.turns.keys().map(|&(address, _)| address).collect();
            inner.slow.retain(|address| in_use.contains(address));
            inner.closing.retain(|task| !task.is_finished());
        }
    }

    pub async fn close_all(&self) {
        let Inner { idle, closing, .. } = std::mem::take(&mut *self.0.lock());
        tokio::join!(join_all(idle.into_iter().map(|(connection, _)| connection.quit())), join_all(closing));
    }
}

impl Inner {
    fn close(&mut self, connection: Connection) {
        self.closing.push(tokio::spawn(connection.quit()));
    }
}
