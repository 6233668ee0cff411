//! Asking a client's host who made a connection (RFC 1413).

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage};

const PORT: u16 = 113;
const LONGEST_REPLY: usize = 1000;

/// `time_limit` is for the whole exchange.
pub fn user(local: SocketAddr, remote: SocketAddr, time_limit: Duration) -> Option<Vec<u8>> {
    let reply = ask(local, remote, time_limit).ok()?;
    let mut user = reply.splitn_str(4, ":").nth(3)?.to_vec();
    user.retain(|&byte| byte != b' ' && !byte.is_ascii_control());
    Some(user).filter(|user| !user.is_empty())
}

fn ask(local: SocketAddr, remote: SocketAddr, time_limit: Duration) -> io::Result<Vec<u8>> {
    let start = Instant::now();
    let at_port = |mut address: SocketAddr, port| {
        address.set_port(port);
        SockaddrStorage::from(address)
    };
    let family = if local.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let mut stream = TcpStream::from(socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    // This bounds the connecting too.
    stream.set_write_timeout(Some(time_limit))?;
    // The server finds the connection by the address that asks.
    socket::bind(stream.as_raw_fd(), &at_port(local, 0))?;
    socket::connect(stream.as_raw_fd(), &at_port(remote, PORT))?;
    stream.write_all(format!("{} , {}\r\n", remote.port(), local.port()).as_bytes())?;
    let (mut reply, mut length) = ([0; LONGEST_REPLY], 0);
    loop {
        // No time left is an error.
        stream.set_read_timeout(Some(time_limit.saturating_sub(start.elapsed())))?;
        match stream.read(&mut reply[length..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            amount => length += amount,
        }
        if let Some(end) = reply[..length].find_byte(b'\n') {
            return Ok(reply[..end].into());
        }
    }
}
