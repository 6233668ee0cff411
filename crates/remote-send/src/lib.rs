//! `remote-send`: takes jobs from `queue-manager` and carries them to the next hop.

mod attempt;
mod back_off;
mod connection;
mod content;
mod dns;
mod hosts;
mod settings;
mod tls;
mod transaction;

use std::io;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nextmail_control::{Watched, layout};
use nextmail_ipc::delivery::Response;
use nextmail_ipc::{AsyncLink, IDLE_LIMIT, inherited};
use nextmail_mail::Outcome;
use nextmail_system::descriptors::Inherited;
use nextmail_system::log;
use nextmail_system::sandbox::Sandbox;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::RwLock;
use tokio::time::timeout;

use content::Content;
pub use settings::RemoteSettings;

/// The resolver's files, and the directories in which tools replace `resolv.conf`.
const RESOLVER_FILES: [&str; 5] =
    ["/etc", "/run/systemd/resolve", "/run/NetworkManager", "/run/resolvconf", "/var/run/resolvconf"];

/// However its servers dawdle, a job ends after this long.
const LONGEST_JOB: Duration = Duration::from_secs(5 * 3600);

struct Sender {
    settings: Watched<RemoteSettings>,
    dns: dns::Dns,
    hosts: hosts::Hosts,
    back_off: back_off::BackOff,
    tls: tokio_rustls::TlsConnector,
    /// Read by each running job, and written to stop.
    working: RwLock<()>,
}

pub fn run() -> anyhow::Result<()> {
    // Only `queue-manager` may connect to it.
    let listener: UnixListener = Inherited::claim()?.one(inherited::LISTENER)?;
    let settings = Watched::load()?;
    Sandbox { read: &[&RESOLVER_FILES[..], &[layout::CONTROL]].concat(), write: &[], network: true }
        .enter()?;
    let (dns, hosts, back_off, working) = Default::default();
    let sender: &Sender =
        Box::leak(Box::new(Sender { settings, dns, hosts, back_off, tls: tls::opportunistic()?, working }));

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut terminate, _hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        tokio::spawn(sender.hosts.close_idle_connections());
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => _ = tokio::spawn(sender.take_jobs(AsyncLink::new(stream))),
                    Err(error) => {
                        log::warning(format_args!("cannot take a connection: {error}"));
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
        let _idle = sender.working.write().await;
        sender.hosts.close_all().await;
        Ok(())
    })
}

impl Sender {
    async fn take_jobs(&self, mut link: AsyncLink) -> io::Result<()> {
        loop {
            let (job, mut content) = timeout(IDLE_LIMIT, Content::receive(&mut link)).await??;
            let _working = self.working.try_read().map_err(io::Error::other)?;
            let mut outcomes = vec![None; job.envelope.recipients.len()];
            let attempted = timeout(LONGEST_JOB, self.attempt(&job, &mut content, &mut outcomes)).await;
            let rest =
                attempted.unwrap_or_else(|_| Some(Outcome::deferral("4.4.2", "The delivery took too long.")));
            let report: Vec<Outcome> =
                outcomes.into_iter().map_while(|outcome| outcome.or_else(|| rest.clone())).collect();
            link.send(&Response::Done(report)).await?;
        }
    }
}
