//! The connections to each host: how many there may be, and those that wait for another message.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::connection::Connection;

/// RFC 5321 §4.5.4.1 frowns on holding a server's slots, so this is short.
const KEPT_IDLE: Duration = Duration::from_secs(2);
const LONGEST_REUSE: Duration = Duration::from_secs(300);
const MOST_IDLE: usize = 512;

/// How long a job waits at a host that has all the connections it may.
const WAIT_FOR_TURN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Hosts(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    turns: HashMap<(SocketAddr, usize), Arc<Semaphore>>,
    /// Oldest first, each with the time from which it has been idle.
    idle: Vec<(Connection, Instant)>,
}

impl Hosts {
    /// Only the holder of a turn opens a connection, and only if none is idle; so `limit` holds for both.
    pub async fn turn(&self, address: SocketAddr, limit: usize) -> Option<OwnedSemaphorePermit> {
        let turns = self
            .0
            .lock()
            .turns
            .entry((address, limit))
            .or_insert_with(|| Semaphore::new(limit).into())
            .clone();
        tokio::time::timeout(WAIT_FOR_TURN, turns.acquire_owned()).await.ok()?.ok()
    }

    pub fn has_idle(&self, address: SocketAddr) -> bool {
        self.0.lock().idle.iter().any(|(connection, _)| connection.address == address)
    }

    pub fn take_idle(&self, address: SocketAddr) -> Option<Connection> {
        let idle = &mut self.0.lock().idle;
        let newest = idle.iter().rposition(|(connection, _)| connection.address == address)?;
        Some(idle.remove(newest).0)
    }

    pub fn keep(&self, connection: Connection) {
        let idle = &mut self.0.lock().idle;
        if connection.opened.elapsed() < LONGEST_REUSE && idle.len() < MOST_IDLE {
            idle.push((connection, Instant::now()));
        } else {
            tokio::spawn(connection.quit());
        }
    }

    pub async fn close_idle_connections(&self) {
        loop {
            tokio::time::sleep(KEPT_IDLE / 2).await;
            let mut inner = self.0.lock();
            for (connection, _) in inner.idle.extract_if(.., |(_, since)| since.elapsed() > KEPT_IDLE) {
                tokio::spawn(connection.quit());
            }
            inner.turns.retain(|_, turns| Arc::strong_count(turns) > 1);
        }
    }

    pub async fn close_all(&self) {
        let idle = std::mem::take(&mut self.0.lock().idle);
        join_all(idle.into_iter().map(|(connection, _)| connection.quit())).await;
    }
}
