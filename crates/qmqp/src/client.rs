//! `qmail-qmqpc`: `qmail-queue`'s interface in front of another host's queue.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use bstr::{BStr, ByteSlice};
use nextmail_control::{BadEntry, Control, Settings, text};
use nextmail_mail::Envelope;
use nextmail_oneshot::queue_exit::{
    BAD_CONFIGURATION, CONNECTION_LOST, DEFERRED, NO_ROOT, NOT_CONNECTED, READ_FAILED, REFUSED, TIMED_OUT,
    WRITE_FAILED,
};
use nextmail_oneshot::{Failure, envelope};
use tempfile::SpooledTempFile;

use crate::put_netstring;

const PORT: u16 = 628;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_REPLY: u64 = 1000;

/// The length is sent first, so a longer message waits in a temporary file.
const MOST_IN_MEMORY: usize = 256 << 10;

/// `control/qmqpservers`.
pub struct QmqpServers(Vec<SocketAddr>);

impl Settings for QmqpServers {
    fn read(control: &mut Control) -> Self {
        let parse = |entry: &BStr| {
            let word = text(entry).map_err(BadEntry::Ignored)?;
            word.parse().or_else(|_| word.parse().map(|ip: IpAddr| (ip, PORT).into())).map_err(|_| {
                BadEntry::Ignored(format!("{entry:?} is not an IP address; write one such as 192.0.2.1"))
            })
        };
        Self(control.list("qmqpservers", parse).unwrap_or_default())
    }
}

fn failure<E: Display>(code: u8, what: impl Display) -> impl Fn(E) -> Failure {
    move |cause| Failure { code, text: format!("{what}: {cause}") }
}

pub fn run() -> Result<u8, Failure> {
    nextmail_oneshot::enter_root().map_err(|failure| Failure { code: NO_ROOT, ..failure })?;
    let QmqpServers(servers) =
        QmqpServers::load().map_err(failure(BAD_CONFIGURATION, "cannot read the control files"))?;
    let mut last = Failure { code: BAD_CONFIGURATION, text: "control/qmqpservers names no server".into() };
    if servers.is_empty() {
        return Err(last);
    }
    let (message, envelope) = (read_message()?, envelope::read()?);
    for server in servers {
        match TcpStream::connect_timeout(&server, CONNECT_TIMEOUT) {
            // No other is tried after this: the message may have been queued.
            Ok(stream) => {
                let reply =
                    exchange(&stream, message, &envelope).map_err(failure(CONNECTION_LOST, server))?;
                let code = match reply.first() {
                    Some(b'K') => return Ok(0),
                    Some(b'D') => REFUSED,
                    Some(b'Z') => DEFERRED,
                    _ => CONNECTION_LOST,
                };
                return Err(Failure { code, text: format!("{server} said {:?}", reply.as_bstr()) });
            }
            Err(error) => {
                let code = if error.kind() == io::ErrorKind::TimedOut { TIMED_OUT } else { NOT_CONNECTED };
                last = failure(code, format!("cannot connect to {server}"))(error);
            }
        }
    }
    Err(last)
}

fn read_message() -> Result<SpooledTempFile, Failure> {
    let mut input = BufReader::with_capacity(64 << 10, io::stdin().lock());
    let mut message = SpooledTempFile::new(MOST_IN_MEMORY);
    while let bytes @ [_, ..] = input.fill_buf().map_err(failure(READ_FAILED, "cannot read the message"))? {
        message.write_all(bytes).map_err(failure(WRITE_FAILED, "cannot write a temporary file"))?;
        let length = bytes.len();
        input.consume(length);
    }
    Ok(message)
}

/// Returns the text of the reply.
fn exchange(stream: &TcpStream, mut message: SpooledTempFile, envelope: &Envelope) -> io::Result<Vec<u8>> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_nodelay(true)?;
    let size = message.stream_position()?;
    message.rewind()?;
    let (before, mut after) = (format!("{size}:"), b",".to_vec());
    put_netstring(&mut after, envelope.sender.as_bytes());
    envelope.recipients.iter().for_each(|recipient| put_netstring(&mut after, recipient.address.as_bytes()));

    let mut output = BufWriter::with_capacity(64 << 10, stream);
    write!(output, "{}:{before}", size + (before.len() + after.len()) as u64)?;
    io::copy(&mut message, &mut output)?;
    output.write_all(&after)?;
    output.write_all(b",")?;
    output.flush()?;

    let (mut input, mut length, mut reply) =
        (BufReader::new(stream).take(LONGEST_REPLY), Vec::new(), Vec::new());
    input.read_until(b':', &mut length)?;
    let length = length.strip_suffix(b":").and_then(|digits| digits.to_str().ok()?.parse().ok());
    let length = length.ok_or_else(|| io::Error::other("the server gave no QMQP reply"))?;
    input.take(length).read_to_end(&mut reply)?;
    Ok(reply)
}
