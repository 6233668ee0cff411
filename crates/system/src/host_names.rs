//! Names for addresses, from the system's resolver.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, SocketAddr};

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

/// `None` if the address has no name, and an error if that cannot be told now.
pub fn of(ip: IpAddr) -> io::Result<Option<Vec<u8>>> {
    let address = SockaddrStorage::from(SocketAddr::new(ip, 0));
    let mut name = [0u8; 1025];
    let (buffer, room) = (name.as_mut_ptr().cast(), name.len() as _);
    // SAFETY: each pointer and length describe a live buffer, and no service name is asked for.
    let status = unsafe {
        libc::getnameinfo(
            address.as_ptr(),
            address.len(),
            buffer,
            room,
            std::ptr::null_mut(),
            0,
            libc::NI_NAMEREQD,
        )
    };
    match status {
        0 => Ok(CStr::from_bytes_until_nul(&name).ok().map(|name| name.to_bytes().into())),
        libc::EAI_NONAME => Ok(None),
        _ => Err(io::Error::other(format!("cannot look up {ip}"))),
    }
}
