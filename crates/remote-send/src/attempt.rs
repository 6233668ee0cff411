//! One attempt at a job: each host in turn, until one answers for the recipients.

use bstr::BString;
use nextmail_ipc::delivery::{HOST_BUSY, is_host_busy};
use nextmail_mail::{Outcome, Verdict};
use nextmail_system::log;
use tokio::time::timeout;

use crate::connection::{Connection, NotOpened, Terms};
use crate::dns::{self, Candidate, Lookup};
use crate::routes::Relay;
use crate::transaction::{Ended, Transaction};
use crate::{LONGEST_JOB, RemoteSettings, Sender};

struct HostFailure {
    outcome: Outcome,
    /// It concerns every message for the host, not only this one.
    is_general: bool,
}

/// At the end of a message, which is where some providers throttle.
fn has_hung_up(outcome: &Outcome) -> bool {
    outcome.verdict == Verdict::Deferral
        && outcome.remote.as_ref().is_none_or(|remote| remote.reply.starts_with(b"421"))
}

impl Sender {
    /// Sends to the hosts of `domain`, and gives an outcome for each recipient.
    pub(crate) async fn deliver(
        &self,
        settings: &RemoteSettings,
        domain: &BString,
        transaction: &mut Transaction<'_, '_>,
    ) -> Vec<Outcome> {
        let attempted = timeout(LONGEST_JOB, self.attempt(settings, domain, transaction)).await;
        let rest =
            attempted.unwrap_or_else(|_| Some(Outcome::deferral("4.4.2", "The delivery took too long.")));
        transaction.outcomes.iter_mut().map_while(|outcome| outcome.take().or_else(|| rest.clone())).collect()
    }

    /// Fills in the outcomes as servers answer. Returns the outcome for those that are left, if any are.
    async fn attempt(
        &self,
        settings: &RemoteSettings,
        domain: &BString,
        transaction: &mut Transaction<'_, '_>,
    ) -> Option<Outcome> {
        let job = transaction.job;
        let relay = settings.routes.find(&job.envelope.sender, domain);
        let destination = relay.map_or_else(|| domain.clone(), Relay::destination);
        if let Some(outcome) = self.back_off.resting(&destination, job.retry_round) {
            return Some(outcome);
        }
        let lookup = Lookup { dns: &self.dns, settings, retry_round: job.retry_round };
        let candidates = match relay {
            Some(relay) => lookup.relay(relay).await,
            None => lookup.exchangers(domain).await,
        };
        let failure = match candidates {
            Ok(candidates) => self.try_hosts(settings, candidates, relay, transaction).await,
            Err(outcome) => Err(HostFailure { is_general: true, outcome }),
        };
        match &failure {
            Err(HostFailure { outcome, is_general: true }) if outcome.verdict == Verdict::Deferral => {
                self.back_off.unreachable(destination, outcome);
            }
            Err(HostFailure { outcome, .. }) if is_host_busy(outcome) => {}
            _ => match transaction.outcomes.iter().flatten().find(|outcome| has_hung_up(outcome)) {
                Some(outcome) => self.back_off.unreachable(destination, outcome),
                None => self.back_off.reached(&destination),
            },
        }
        failure.err().map(|failure| failure.outcome)
    }

    async fn try_hosts(
        &self,
        settings: &RemoteSettings,
        mut candidates: Vec<Candidate>,
        relay: Option<&Relay>,
        transaction: &mut Transaction<'_, '_>,
    ) -> Result<(), HostFailure> {
        let is_skipped = |candidate: &mut Candidate| self.back_off.is_skipped(candidate.address);
        let best_skipped = candidates.extract_if(.., is_skipped).map(|skipped| skipped.preference).min();
        candidates
            .sort_by_cached_key(|candidate| (candidate.preference, !self.hosts.has_idle(candidate.address)));
        let mut reported: Option<HostFailure> = None;
        let mut busy: Option<(u16, HostFailure)> = None;
        for candidate in &candidates {
            // Our own limit is no reason to go to a backup.
            if busy.as_ref().is_some_and(|(preference, _)| *preference < candidate.preference) {
                break;
            }
            let Err(failure) = self.try_host(settings, candidate, relay, transaction).await else {
                return Ok(());
            };
            if is_host_busy(&failure.outcome) {
                busy = Some((candidate.preference, failure));
                continue;
            }
            // We have reached ourselves. Hosts that are no better must not be tried.
            if failure.outcome.verdict == Verdict::Failure {
                let has_better = best_skipped.is_some_and(|skipped| skipped < candidate.preference);
                reported = reported.or((!has_better).then_some(failure));
                break;
            }
            // A server's own words say more than a failure to reach the next.
            if reported
                .as_ref()
                .is_none_or(|earlier| earlier.outcome.remote.is_none() && failure.outcome.remote.is_some())
            {
                reported = Some(failure);
            }
        }
        let all_skipped =
            || Outcome::deferral("4.4.1", "Not tried, since every address has timed out lately.");
        Err(busy
            .map(|(_, failure)| failure)
            .or(reported)
            .unwrap_or_else(|| HostFailure { outcome: all_skipped(), is_general: true }))
    }

    async fn try_host(
        &self,
        settings: &RemoteSettings,
        candidate: &Candidate,
        relay: Option<&Relay>,
        transaction: &mut Transaction<'_, '_>,
    ) -> Result<(), HostFailure> {
        let Some(turn) =
            self.hosts.turn(candidate.address, settings.per_host, transaction.job.waits_for_host).await
        else {
            let reason =
                format!("{} has all the connections that control/concurrencyhost allows.", candidate.address);
            return Err(HostFailure { outcome: Outcome::deferral(HOST_BUSY, reason), is_general: false });
        };
        let terms = Terms::new(settings, candidate, relay)
            .map_err(|outcome| HostFailure { outcome, is_general: true })?;
        let mut idle = self.hosts.take_idle(candidate.address, &terms, &turn);
        while !transaction.is_done() {
            let was_used = idle.is_some();
            let mut connection = match idle.take() {
                Some(connection) => connection,
                None => self
                    .open(settings, candidate, &terms)
                    .await
                    .map_err(|outcome| HostFailure { outcome, is_general: true })?,
            };
            // An address behind NAT is not on any interface of ours, but the greeting gives it away.
            if relay.is_none() && connection.server_name.eq_ignore_ascii_case(&settings.me) {
                self.hosts.close(connection);
                return Err(HostFailure { outcome: dns::mail_loop(), is_general: true });
            }
            match transaction.run(&mut connection).await {
                Ended::Settled { is_reusable: true } if connection.is_in_step() => idle = Some(connection),
                Ended::Settled { .. } => self.hosts.close(connection),
                // The server may have timed out, or have a limit on messages for each connection.
                Ended::Failed(_) if was_used => {}
                Ended::Failed(outcome) => {
                    // RFC 3463 §3.2: these codes speak of an address.
                    let is_general = !outcome.status().starts_with("4.1.");
                    // After a lost connection, QUIT could land inside the message.
                    if outcome.remote.is_some() {
                        self.hosts.close(connection);
                    }
                    return Err(HostFailure { outcome, is_general });
                }
            }
        }
        idle.into_iter().for_each(|connection| self.hosts.keep(connection));
        Ok(())
    }

    async fn open(
        &self,
        settings: &RemoteSettings,
        candidate: &Candidate,
        terms: &Terms,
    ) -> Result<Connection, Outcome> {
        let mut may_start_tls = true;
        loop {
            let opened = Connection::open(settings, candidate, terms, may_start_tls).await;
            self.back_off.dialled(candidate.address, matches!(opened, Err(NotOpened::TimedOut(_))));
            match opened {
                Ok(connection) => return Ok(connection),
                Err(NotOpened::TimedOut(outcome) | NotOpened::Other(outcome)) => return Err(outcome),
                // An old server that we cannot agree with. TLS was only ever a preference here.
                Err(NotOpened::OptionalTls) => {
                    log::warning(format_args!("TLS with {} failed; trying without", candidate.address));
                    may_start_tls = false;
                }
            }
        }
    }
}
