//! Asking an owner's worker whether an address exists and has room. Only it can see into the home.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use nextmail_ipc::delivery::{LocalJob, NoContent, hand_over};
use nextmail_ipc::directory::{Answer, Presence};
use nextmail_ipc::mailbox::{Mailbox, Permit, WorkerId};
use nextmail_ipc::{Link, Pool};
use parking_lot::Mutex;

use crate::workers::Workers;

const DEADLINE: Duration = Duration::from_secs(10);

const REMEMBERED_FOR: Duration = Duration::from_secs(2);
const MOST_REMEMBERED: usize = 10_000;

/// A mailbox with less room could fill while it is remembered.
const AMPLE_ROOM: u64 = 256 << 20;

#[derive(Default)]
pub struct Probes {
    links: Pool<Link, WorkerId>,
    /// Only good news: a stale refusal would bounce mail. The key has all that the directory says.
    remembered: Mutex<HashMap<Mailbox, (Instant, Presence)>>,
}

impl Probes {
    pub fn presence(&self, workers: &Workers, permit: Permit, mailbox: Mailbox) -> anyhow::Result<Presence> {
        if let Some(&(when, presence)) = self.remembered.lock().get(&mailbox)
            && when.elapsed() < REMEMBERED_FOR
        {
            return Ok(presence);
        }
        let worker = permit.worker;
        let (connect, job) =
            (|| Link::new(workers.connect(worker)?).with_timeout(DEADLINE), LocalJob::Probe { permit });
        let answer: Answer<Presence> =
            (self.links.exchange(worker, connect, |link| hand_over(link, &job, &mut NoContent)))
                .with_context(|| format!("the delivery worker of {} does not answer", worker.owner))?;
        let presence = answer.map_err(|cause| anyhow!(cause))?;
        if matches!(presence, Presence::Exists { room } if room.is_none_or(|room| (AMPLE_ROOM..u64::MAX).contains(&room)))
        {
            let mut remembered = self.remembered.lock();
            if remembered.len() >= MOST_REMEMBERED {
                remembered.clear();
            }
            remembered.insert(mailbox, (Instant::now(), presence));
        }
        Ok(presence)
    }
}
