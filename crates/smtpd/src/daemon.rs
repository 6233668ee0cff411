//! `smtpd`: one confined process for all the ports.

use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use nextmail_control::tcprules::Rule;
use nextmail_control::{Watched, layout};
use nextmail_ipc::{AsyncLink, Link, inherited};
use nextmail_oneshot::{QUEUE_VARIABLE, SitePrograms};
use nextmail_smtp::server::Peer;
use nextmail_system::sandbox::Sandbox;
use nextmail_system::{log, net};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::client::{Client, Service};
use crate::directory::Directory;
use crate::queueing::{self, Queue};
use crate::tls::Certificates;
use crate::variables::Variables;
use crate::visit::Visit;
use crate::{Server, SmtpdSettings, qmqp_connection, smtp_connection};

/// How long messages that are on their way get to finish after SIGTERM.
const DRAIN_LIMIT: Duration = Duration::from_secs(30);

struct Daemon {
    server: Server,
    settings: Watched<SmtpdSettings>,
    filters_all_mail: bool,
}

pub fn run() -> anyhow::Result<()> {
    let mut sockets = nextmail_control::inherit()?;
    let settings = Watched::<SmtpdSettings>::load()?;
    settings.current().warn_of_missing_rcpthosts();
    // Counted first: it reads files that the sandbox hides.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2);
    let own_addresses = net::own_addresses().unwrap_or_default();
    Sandbox { read: &[layout::CONTROL], write: &[], network: false }.enter()?;

    let server = Server {
        certificates: Some(Certificates::follow(Link::new(sockets.one::<UnixStream>(inherited::PARENT)?))?),
        checker: None,
        admission: Default::default(),
        directory: Directory::for_daemon(),
        queue: Queue::Linked(Default::default()),
        own_addresses,
        stopping: watch::Sender::new(false),
    };
    let daemon: &Daemon =
        Box::leak(Box::new(Daemon { server, settings, filters_all_mail: SitePrograms::filter_the_queue() }));
    let mut runtime = match threads {
        0 | 1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    runtime.worker_threads(threads.max(1)).enable_all().build()?.block_on(async {
        let (mut terminate, _hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
        let (mut replaced, mut listening) = (signal(SignalKind::user_defined1())?, JoinSet::new());
        for service in Service::ALL {
            for listener in sockets.all::<std::net::TcpListener>(service.name()) {
                listener.set_nonblocking(true)?;
                listening.spawn(daemon.listen(service, TcpListener::from_std(listener)?));
            }
        }
        tokio::select! {
            _ = terminate.recv() => {}
            // Another `smtpd` has the ports now. Our sessions take as long as they need.
            () = async {
                replaced.recv().await;
                listening.shutdown().await;
                daemon.server.stopping.closed().await;
            } => {}
        }
        daemon.server.stopping.send_replace(true);
        let _ = tokio::time::timeout(DRAIN_LIMIT, daemon.server.stopping.closed()).await;
        Ok(())
    })
}

impl Daemon {
    async fn listen(&'static self, service: Service, listener: TcpListener) {
        let (mut stopping, mut runner) = (self.server.stopping.subscribe(), None);
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = stopping.wait_for(|&is_stopping| is_stopping) => return,
            };
            let (stream, ip) = match accepted {
                Ok((stream, client)) => (stream, client.ip().to_canonical()),
                Err(error) => {
                    log::warning(format_args!("cannot take a connection: {error}"));
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let settings = self.settings.current();
            // One at a time, so that a flood of connections waits in the kernel, and not in the runner.
            let rule = match settings.rules.file(service.name()) {
                Some(_) => find_rule(&mut runner, service, ip).await,
                None => Ok(Rule::default()),
            };
            match rule {
                Ok(rule) if rule.denies => log::note(format_args!("{ip} dropped: tcprules deny it")),
                Ok(rule) => self.admit(service, stream, ip, settings, &rule),
                Err(error) => log::warning(format_args!("{ip} dropped: cannot read its tcprules: {error}")),
            }
        }
    }

    fn admit(
        &'static self,
        service: Service,
        stream: TcpStream,
        ip: IpAddr,
        settings: Arc<SmtpdSettings>,
        rule: &Rule,
    ) {
        let variables = Variables::Rule(rule);
        let mut client = Client::new(service, Some(ip), &settings, &variables, rule.allows_explicitly());
        let place = match self.server.admission.enter(&settings, &client) {
            Ok(place) => place,
            // The socket is new, so this fits in its buffer and costs no task.
            Err(reply) if service == Service::Smtp => {
                let line = format!("{reply}\r\n");
                let _ = stream.into_std().and_then(|mut stream| stream.write(line.as_bytes()));
                return;
            }
            Err(_) => return,
        };
        client.server_ip = stream.local_addr().ok().map(|address| address.ip().to_canonical());
        client.is_filtered =
            rule.variable(QUEUE_VARIABLE).map_or(self.filters_all_mail, |name| !name.is_empty());
        let (config, may_offer_tls) = (variables.adjust(&settings.session), !variables.is_on("DISABLETLS"));
        let peer = Peer {
            client_address: ip.to_string().into(),
            client_name: None,
            client_user: None,
            server_name: settings.me.clone(),
        };
        let visit = Visit::new(&self.server, settings, client);
        match service {
            Service::Smtp => tokio::spawn(async move {
                let session = smtp_connection::begin(&visit, config, peer, may_offer_tls);
                smtp_connection::serve(visit, session, stream).await;
                drop(place);
            }),
            Service::Netstrings(protocol) => tokio::spawn(async move {
                qmqp_connection::serve(visit, protocol, config, peer, stream).await;
                drop(place);
            }),
        };
    }
}

/// `kept` is a link from the last time, which the runner may have closed since.
async fn find_rule(kept: &mut Option<AsyncLink>, service: Service, ip: IpAddr) -> io::Result<Rule> {
    if let Some(link) = kept
        && let Ok(answer) = queueing::ask_rule(link, service, ip).await
    {
        return answer.map_err(io::Error::other);
    }
    *kept = None;
    let mut link = AsyncLink::connect(layout::SMTP_RUNNER_SOCKET).await?;
    let answer = queueing::ask_rule(&mut link, service, ip).await?;
    *kept = Some(link);
    answer.map_err(io::Error::other)
}
