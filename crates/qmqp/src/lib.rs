//! QMQP and QMTP, which are made of netstrings: `length:bytes,`.

pub mod client;

mod request;

pub use request::{Event, Fault, Protocol, RequestReader};

pub fn put_netstring(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend(format!("{}:", bytes.len()).bytes());
    out.extend(bytes);
    out.push(b',');
}
