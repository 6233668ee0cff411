//! The sockets that the programs listen on.

use std::fs;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixListener;

use anyhow::Context;
use nextmail_control::listen::{Listener, Listeners};
use nextmail_system::{Ids, log, net};
use nix::errno::Errno;

pub fn bind_unix(path: &str, only_caller: Option<Ids>) -> anyhow::Result<UnixListener> {
    let bind = || {
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        match only_caller {
            Some(caller) => chown(path, Some(caller.uid), None)?,
            None => fs::set_permissions(path, fs::Permissions::from_mode(0o666))?,
        }
        std::io::Result::Ok(listener)
    };
    bind().with_context(|| format!("cannot make the socket {path}"))
}

#[derive(Default)]
pub struct Ports(Vec<(Listener, TcpListener)>);

impl Ports {
    /// Opens all that is listed, or changes nothing. Returns whether the set has changed.
    pub fn update(&mut self, listeners: &Listeners) -> anyhow::Result<bool> {
        let (wanted, skipped): (Vec<&Listener>, Vec<_>) =
            listeners.0.iter().partition(|listener| listener.is_built());
        for Listener { service, address } in skipped {
            log::warning(format_args!(
                "control/listen: skipping {service} {address}: this release has no such service"
            ));
        }
        let mut added = Vec::new();
        for &listener in wanted.iter().filter(|&&wanted| !self.0.iter().any(|(open, _)| open == wanted)) {
            let address = listener.address;
            let has_ipv4_line =
                wanted.iter().any(|other| other.address.is_ipv4() && other.address.port() == address.port());
            match net::listen(address, has_ipv4_line) {
                Err(error) if has_ipv4_line && error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32) => {
                    log::warning(format_args!("control/listen: skipping {address}: this host has no IPv6"));
                }
                Err(error)
                    if error.kind() == std::io::ErrorKind::AddrInUse
                        && self.0.iter().any(|(open, _)| open.address.port() == address.port()) =>
                {
                    anyhow::bail!(
                        "control/listen: restart NextMail to move port {} to {address}",
                        address.port()
                    );
                }
                socket => added.push((
                    *listener,
                    socket.with_context(|| format!("control/listen: cannot listen on {address}"))?,
                )),
            }
        }
        let removed = self.0.extract_if(.., |(open, _)| !wanted.contains(&&*open)).count();
        let has_changed = removed + added.len() > 0;
        self.0.append(&mut added);
        Ok(has_changed)
    }

    /// Each is named for its service.
    pub fn descriptors(&self) -> impl Iterator<Item = (&str, BorrowedFd<'_>)> {
        self.0.iter().map(|(listener, socket)| (listener.service, socket.as_fd()))
    }
}
