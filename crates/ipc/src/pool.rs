//! Idle connections, kept for the next request.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{IDLE_LIMIT, Link};

/// Well inside the time after which a server hangs up.
const KEPT_FOR: Duration = Duration::from_secs(IDLE_LIMIT.as_secs() / 2);
const MOST_KEPT: usize = 256;

/// Connections of type `L` to the peers that `K` tells apart.
pub struct Pool<L = Link, K = ()>(Mutex<VecDeque<(K, L, Instant)>>);

impl<L, K> Default for Pool<L, K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<L, K: PartialEq> Pool<L, K> {
    pub fn take(&self, peer: &K) -> Option<L> {
        let mut idle = self.0.lock();
        while idle.front().is_some_and(|(.., since)| since.elapsed() > KEPT_FOR) {
            idle.pop_front();
        }
        let newest = idle.iter().rposition(|(found, ..)| found == peer)?;
        idle.remove(newest).map(|(_, link, _)| link)
    }

    pub fn put(&self, peer: K, link: L) {
        let mut idle = self.0.lock();
        if idle.len() == MOST_KEPT {
            idle.pop_front();
        }
        idle.push_back((peer, link, Instant::now()));
    }
}

impl<L: Idle, K: PartialEq> Pool<L, K> {
    /// Passes over links whose peer has gone: for a request that could not be repeated.
    pub fn take_open(&self, peer: &K) -> Option<L> {
        std::iter::from_fn(|| self.take(peer)).find(L::is_open)
    }
}

pub trait Idle {
    /// Whether a link that was left idle can take a request.
    fn is_open(&self) -> bool;
}

impl<K: PartialEq> Pool<Link, K> {
    /// Does `exchange` on an idle or new link. If the peer has gone, as it has after a restart,
    /// does it once more on a new one: so `exchange` must be safe to repeat.
    pub fn exchange<T>(
        &self,
        peer: K,
        connect: impl Fn() -> io::Result<Link>,
        mut exchange: impl FnMut(&mut Link) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut attempt = |idle: Option<Link>| {
            let mut link = idle.map_or_else(&connect, Ok)?;
            Ok((exchange(&mut link)?, link))
        };
        let (answer, link) = match attempt(self.take(&peer)) {
            Err(error) if Link::is_closed(&error) => {
                self.0.lock().retain(|(found, ..)| *found != peer);
                attempt(None)
            }
            result => result,
        }?;
        self.put(peer, link);
        Ok(answer)
    }
}
