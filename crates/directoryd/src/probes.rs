//! Asking an owner's worker whether an address exists and has room. Only it can see into the home.

use std::time::Duration;

use anyhow::{Context, anyhow};
use nextmail_ipc::delivery::{LocalJob, NoContent, hand_over};
use nextmail_ipc::directory::{Answer, Presence};
use nextmail_ipc::mailbox::{Permit, WorkerId};
use nextmail_ipc::{Link, Pool};

use crate::workers::Workers;

const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Probes(Pool<Link, WorkerId>);

impl Probes {
    pub fn presence(&self, workers: &Workers, permit: Permit) -> anyhow::Result<Presence> {
        let worker = permit.worker;
        let connect = || Link::new(workers.connect(worker)?).with_timeout(DEADLINE);
        let job = LocalJob::Probe { permit };
        let answer = self
            .0
            .exchange(worker, connect, |link| hand_over::<Answer<Presence>>(link, &job, &mut NoContent));
        answer
            .with_context(|| format!("the delivery worker of {} does not answer", worker.owner))?
            .map_err(|cause| anyhow!(cause))
    }
}
