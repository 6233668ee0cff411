//! `smtpd`: takes mail from the network, asks `directoryd` about each recipient, and streams each
//! message to `queue-submit`.

mod admission;
mod connection;
mod directory;
mod patience;
mod policy;
mod queueing;
mod settings;
mod tls;
mod variables;

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nextmail_control::{Watched, layout};
use nextmail_ipc::{AsyncLink, Link, Pool, inherited};
use nextmail_system::descriptors::Inherited;
use nextmail_system::sandbox::Sandbox;
use nextmail_system::{log, net};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use settings::SmtpdSettings;
pub use tls::parse_certificate;
pub use variables::HONOURED_VARIABLES;

/// How long messages that are on their way get to finish after SIGTERM.
const DRAIN_LIMIT: Duration = Duration::from_secs(30);

struct Server {
    settings: Watched<SmtpdSettings>,
    certificates: tls::Certificates,
    admission: admission::Admission,
    directory: directory::Directory,
    queue_links: Pool<AsyncLink>,
    /// As they were at the start: the sandbox hides later changes.
    own_addresses: Vec<IpAddr>,
    /// Every listener and session holds a receiver, so it closes when the last has ended.
    stopping: watch::Sender<bool>,
}

pub fn run() -> anyhow::Result<()> {
    let mut sockets = Inherited::claim()?;
    let settings = Watched::<SmtpdSettings>::load()?;
    if settings.current().accepted_domains.is_none() {
        log::warning(
            "control/rcpthosts is missing, so strangers may send only to the domains that are served here",
        );
    }
    // Counted first: it reads files that the sandbox hides.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2);
    let own_addresses = net::own_addresses().unwrap_or_default();
    Sandbox { read: &[layout::CONTROL], write: &[], network: false }.enter()?;

    let server: &Server = Box::leak(Box::new(Server {
        settings,
        certificates: tls::Certificates::follow(Link::new(sockets.one::<UnixStream>(inherited::PARENT)?))?,
        admission: Default::default(),
        directory: Default::default(),
        queue_links: Pool::default(),
        own_addresses,
        stopping: watch::Sender::new(false),
    }));
    let mut runtime = match threads {
        0 | 1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    runtime.worker_threads(threads.max(1)).enable_all().build()?.block_on(async {
        let (mut terminate, _hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
        for listener in sockets.all::<std::net::TcpListener>("smtp") {
            listener.set_nonblocking(true)?;
            tokio::spawn(server.listen(TcpListener::from_std(listener)?));
        }
        terminate.recv().await;
        server.stopping.send_replace(true);
        let _ = tokio::time::timeout(DRAIN_LIMIT, server.stopping.closed()).await;
        Ok(())
    })
}

impl Server {
    async fn listen(&'static self, listener: TcpListener) {
        let mut stopping = self.stopping.subscribe();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = stopping.wait_for(|&is_stopping| is_stopping) => return,
            };
            match accepted {
                Ok((stream, client)) => self.admit(stream, client),
                Err(error) => {
                    log::warning(format_args!("cannot take a connection: {error}"));
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    fn admit(&'static self, stream: TcpStream, client: SocketAddr) {
        let settings = self.settings.current();
        let client = policy::Client::new(&settings, client.ip());
        match self.admission.enter(&settings, &client) {
            Ok(place) => {
                tokio::spawn(async move {
                    connection::serve(self, settings, client, stream).await;
                    drop(place);
                });
            }
            // The socket is new, so this fits in its buffer and costs no task.
            Err(reply) => {
                _ = stream.into_std().and_then(|mut stream| stream.write(format!("{reply}\r\n").as_bytes()))
            }
        }
    }
}
