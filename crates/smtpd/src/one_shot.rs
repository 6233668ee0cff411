//! `smtpd-session`: one client on descriptors 0 and 1, described by tcpserver's variables.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bstr::ByteSlice;
use nextmail_control::tcprules::{Caller, Rule};
use nextmail_control::{Accounts, Control, Settings, certificates, layout};
use nextmail_oneshot::SitePrograms;
use nextmail_qmqp::Protocol;
use nextmail_smtp::server::{Peer, Session};
use nextmail_system::{Ids, log, net};
use tokio::sync::watch;

use crate::checkpassword::Checker;
use crate::client::{Client, Service};
use crate::directory::Directory;
use crate::queueing::Queue;
use crate::stdio::{self, Stdio};
use crate::tls::Certificates;
use crate::variables::Variables;
use crate::visit::Visit;
use crate::{Server, SmtpdSettings, qmqp_connection, smtp_connection};

const ENVIRONMENT: Variables = Variables::Environment;

/// Of a QMQP or QMTP connection, as in qmail.
const LONGEST_RUN: Duration = Duration::from_secs(3600);

/// Returns the exit status.
pub fn run() -> u8 {
    let mut arguments = std::env::args_os().skip(1);
    let name = arguments.next().unwrap_or_default();
    let Some(service) = Service::ALL.into_iter().find(|service| name == service.name()) else {
        eprintln!("smtpd-session: fatal: run qmail-smtpd, qmail-qmqpd or qmail-qmtpd instead");
        return 100;
    };
    let (program, trouble) = match service {
        Service::Smtp => ("qmail-smtpd", 1),
        Service::Netstrings(Protocol::Qmqp) => ("qmail-qmqpd", 111),
        Service::Netstrings(Protocol::Qmtp) => ("qmail-qmtpd", 111),
    };
    log::name_program(program);
    // `sendmail -bs` sets the addresses too, but no port, and its caller wants no log.
    let is_under_tcpserver =
        ENVIRONMENT.get("PROTO").is_some() && ENVIRONMENT.switch("TCPREMOTEPORT") == Some(true);
    let Ok((input, output)) = stdio::take_client(is_under_tcpserver) else { return trouble };
    let served = match service {
        Service::Smtp => serve_smtp(arguments.collect(), input, output),
        Service::Netstrings(protocol) => serve_netstrings(protocol, input, output),
    };
    served.unwrap_or_else(|error| {
        log::alert(format_args!("{error:#}"));
        trouble
    })
}

fn serve_smtp(arguments: Vec<OsString>, input: File, mut output: File) -> Result<u8> {
    let is_secure = ENVIRONMENT.is_on("SMTPS");
    let (visit, session) = begin_smtp(arguments, is_secure).inspect_err(|_| {
        if !is_secure {
            let _ = output.write_all(b"421 4.3.0 The server cannot read its settings; try again later\r\n");
        }
    })?;
    let has_quit = block_on(async {
        match (Stdio::new(input, output), is_secure) {
            (stream, true) => smtp_connection::serve_securely(visit, session, stream).await,
            (stream, false) => smtp_connection::serve(visit, session, stream).await,
        }
    })?;
    Ok(u8::from(!has_quit))
}

fn begin_smtp(arguments: Vec<OsString>, is_secure: bool) -> Result<(Visit, Session)> {
    let (mut server, settings, mut client) = prepare(Service::Smtp)?;
    settings.warn_of_missing_rcpthosts();
    if is_secure || !ENVIRONMENT.is_on("DISABLETLS") {
        server.certificates = Certificates::readable()?;
    }
    ensure!(
        !is_secure || server.certificates.is_some(),
        "SMTPS is set, but {} cannot be used",
        certificates::DEFAULT
    );
    server.checker = Checker::from_arguments(arguments);
    let offer = Checker::offer(server.checker.as_ref(), &ENVIRONMENT, &settings)?;
    client.is_filtered = SitePrograms::load()?.queue.is_some();
    let config = ENVIRONMENT.adjust(&settings.session);
    let visit = Visit::new(Box::leak(Box::new(server)), settings.into(), client);
    let mut session = smtp_connection::begin(&visit, config, peer(), true);
    offer.into_iter().for_each(|offer| session.offer_auth(offer));
    Ok((visit, session))
}

fn serve_netstrings(protocol: Protocol, input: File, output: File) -> Result<u8> {
    let (server, mut settings, client) = prepare(Service::Netstrings(protocol))?;
    settings.timeout = LONGEST_RUN;
    let config = ENVIRONMENT.adjust(&settings.session);
    let visit = Visit::new(Box::leak(Box::new(server)), Arc::new(settings), client);
    let served = block_on(async {
        let serving = qmqp_connection::serve(visit, protocol, config, peer(), Stdio::new(input, output));
        tokio::time::timeout(LONGEST_RUN, serving).await
    })?;
    served.map_err(|_| anyhow!("the connection has lasted an hour"))
}

fn prepare(service: Service) -> Result<(Server, SmtpdSettings, Client)> {
    let root = nextmail_oneshot::enter_root().map_err(|failure| anyhow!(failure.text))?;
    let mut control = Control::default();
    let (settings, accounts) = (SmtpdSettings::read_as(&mut control, true), Accounts::read(&mut control));
    control.finish()?;
    // Without `control/ids` the daemons run as the installation's owner, who need not be us.
    let owner = || std::fs::metadata(layout::CONTROL).map(|found| Ids { uid: found.uid(), gid: found.gid() });
    let accounts = if accounts.separated { accounts } else { Accounts::shared(owner()?) };

    let address = |name| Some(ENVIRONMENT.get(name)?.to_str().ok()?.parse::<IpAddr>().ok()?.to_canonical());
    let client = |has_own_rule| Client {
        server_ip: address("TCPLOCALIP"),
        ..Client::new(service, address("TCPREMOTEIP"), &settings, &ENVIRONMENT, has_own_rule)
    };
    let client = match client(false) {
        stranger if service == Service::QMQP && !stranger.is_trusted() => {
            client(find_rule(service, &settings)?.allows_explicitly())
        }
        client => client,
    };
    let uid = Ids::current().uid;
    let server = Server {
        certificates: None,
        checker: None,
        admission: Default::default(),
        directory: Directory::for_one_shot(accounts.may_receive_mail(uid)),
        queue: Queue::Direct { root, is_qmaild: uid == accounts.qmaild.uid },
        own_addresses: net::own_addresses().unwrap_or_default(),
        stopping: watch::Sender::new(false),
    };
    Ok((server, settings, client))
}

/// The rule that tcpserver has applied. Nothing in the environment says which it was.
fn find_rule(service: Service, settings: &SmtpdSettings) -> Result<Rule> {
    let [ip, host, info] =
        ["TCPREMOTEIP", "TCPREMOTEHOST", "TCPREMOTEINFO"].map(|name| ENVIRONMENT.get(name).map(Vec::from));
    let Some(ip) = &ip else { return Ok(Rule::default()) };
    Ok(settings.rules.find(service.name(), &Caller { ip, host: host.as_deref(), info: info.as_deref() })?)
}

fn peer() -> Peer {
    let unknown = || "unknown".into();
    Peer {
        client_address: ENVIRONMENT.get("TCPREMOTEIP").unwrap_or_else(unknown),
        client_name: ENVIRONMENT.get("TCPREMOTEHOST"),
        client_user: ENVIRONMENT.get("TCPREMOTEINFO"),
        server_name: ENVIRONMENT
            .get("TCPLOCALHOST")
            .or(ENVIRONMENT.get("TCPLOCALIP"))
            .unwrap_or_else(unknown),
    }
}

fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work))
}
