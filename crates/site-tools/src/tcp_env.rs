//! `tcp-env`.

use std::ffi::OsString;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use lexopt::Arg::{Short, Value};
use lexopt::ValueExt;
use nextmail_oneshot::Failure;
use nextmail_system::host_names;

use crate::ident;

const USAGE: &str = "usage: tcp-env [-rR] [-t seconds] program [argument...]";

pub fn run() -> Result<u8, Failure> {
    // As in qmail, bad usage is temporary too.
    let (mut command, ident_limit) =
        parse().map_err(|error| Failure::temporary(format_args!("{error}\n{USAGE}")))?;
    if std::env::var_os("PROTO").is_none_or(|protocol| protocol != "TCP") {
        describe(&mut command, ident_limit).map_err(|error| {
            Failure::temporary(format_args!("descriptor 0 is not a TCP connection: {error}"))
        })?;
    }
    let error = command.exec();
    Err(Failure::temporary(format_args!("cannot run {}: {error}", command.get_program().display())))
}

fn parse() -> Result<(Command, Option<Duration>), lexopt::Error> {
    let (mut parser, mut asks_ident, mut seconds) = (nextmail_oneshot::options(), true, 30);
    loop {
        match parser.next()?.ok_or("no program is named")? {
            Short(letter @ ('r' | 'R')) => asks_ident = letter == 'r',
            Short('t') => seconds = parser.value()?.parse::<u32>()?,
            Value(program) => {
                let mut command = Command::new(program);
                command.args(parser.raw_args()?);
                return Ok((command, asks_ident.then_some(Duration::from_secs(seconds.into()))));
            }
            // qmail goes on, so a working inetd.conf may have one. A warning would reach the client.
            _ => _ = parser.optional_value(),
        }
    }
}

fn describe(command: &mut Command, ident_limit: Option<Duration>) -> io::Result<()> {
    let connection = TcpStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let unmapped = |address: SocketAddr| match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    };
    let (local, remote) = (unmapped(connection.local_addr()?), unmapped(connection.peer_addr()?));
    let mut set = |name: &str, value: Option<Vec<u8>>| match value {
        Some(value) => _ = command.env(name, OsString::from_vec(value)),
        None => _ = command.env_remove(name),
    };
    set("PROTO", Some("TCP".into()));
    for (end, address) in [("LOCAL", local), ("REMOTE", remote)] {
        let name = host_names::of(address.ip()).unwrap_or(Some("softdnserror".into()));
        set(&format!("TCP{end}IP"), Some(address.ip().to_string().into()));
        set(&format!("TCP{end}PORT"), Some(address.port().to_string().into()));
        set(&format!("TCP{end}HOST"), name.map(|name| name.to_ascii_lowercase()));
    }
    set("TCPREMOTEINFO", ident_limit.and_then(|limit| ident::user(local, remote, limit)));
    Ok(())
}
