//! `remote-send`: takes jobs from `queue-manager` and carries them to the next hop.

pub mod one_shot;
pub mod runner;
pub mod timeouts;

mod attempt;
mod back_off;
mod connection;
mod content;
mod dns;
mod hosts;
mod login;
mod reports;
mod routes;
mod settings;
mod tls;
mod transaction;
mod verifier;

use std::io;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nextmail_control::{Watched, layout};
use nextmail_ipc::delivery::{RemoteRequest, Response};
use nextmail_ipc::{AsyncLink, IDLE_LIMIT, inherited};
use nextmail_system::log;
use nextmail_system::sandbox::Sandbox;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::RwLock;
use tokio::time::timeout;

use content::Content;
pub use settings::RemoteSettings;
use transaction::Transaction;

/// The resolver's files, and the directories in which tools replace `resolv.conf`.
const RESOLVER_FILES: [&str; 5] =
    ["/etc", "/run/systemd/resolve", "/run/NetworkManager", "/run/resolvconf", "/var/run/resolvconf"];

/// Where systems keep their trusted certificates, apart from `/etc`.
const CERTIFICATE_FILES: [&str; 3] =
    ["/usr/share/ca-certificates", "/usr/local/share/ca-certificates", "/var/lib/ca-certificates"];

/// However its servers dawdle, a job ends after this long.
const LONGEST_JOB: Duration = Duration::from_secs(5 * 3600);

#[derive(Default)]
struct Sender {
    dns: dns::Dns,
    hosts: hosts::Hosts,
    back_off: back_off::BackOff,
    /// Read by each running job, and written to stop.
    working: RwLock<()>,
}

pub fn run() -> anyhow::Result<()> {
    // Only `queue-manager` may connect to it.
    let listener: UnixListener = nextmail_control::inherit()?.one(inherited::LISTENER)?;
    let settings: &Watched<RemoteSettings> = Box::leak(Box::new(Watched::load()?));
    let named_roots =
        ["SSL_CERT_FILE", "SSL_CERT_DIR"].map(|variable| std::env::var(variable).unwrap_or_default());
    let named_roots = named_roots.iter().flat_map(|paths| paths.split_terminator(':'));
    let read: Vec<_> =
        named_roots.chain(RESOLVER_FILES).chain(CERTIFICATE_FILES).chain([layout::CONTROL]).collect();
    Sandbox { read: &read, write: &[], network: true }.enter()?;
    let sender: &Sender = Box::leak(Box::default());

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut terminate, _hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        tokio::spawn(sender.hosts.close_idle_connections());
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => _ = tokio::spawn(sender.take_jobs(settings, AsyncLink::new(stream))),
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
    async fn take_jobs(&self, settings: &Watched<RemoteSettings>, mut link: AsyncLink) -> io::Result<()> {
        loop {
            let (request, mut content) = timeout(IDLE_LIMIT, Content::receive(&mut link)).await??;
            let _working = self.working.try_read().map_err(io::Error::other)?;
            let RemoteRequest::Deliver(job) = &request else {
                let timeouts = self.back_off.timeouts();
                if matches!(request, RemoteRequest::ClearTimeouts) {
                    self.back_off.clear();
                }
                link.send(&Response::Done(timeouts)).await?;
                continue;
            };
            let domain =
                job.envelope.recipients.first().ok_or(io::ErrorKind::InvalidData)?.address.domain_key();
            let report =
                self.deliver(&settings.current(), &domain, &mut Transaction::new(job, &mut content)).await;
            link.send(&Response::Done(report)).await?;
        }
    }
}
