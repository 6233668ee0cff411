//! Logging in to a relay (RFC 4954).

use std::io;

use bstr::{BString, ByteSlice};
use nextmail_mail::{Outcome, Verdict};
use nextmail_smtp::client::Reply;

use crate::connection::Connection;

const LOGGED_IN: u16 = 235;
const GO_ON: u16 = 334;

/// RFC 4954 §4: an initial response must leave the command within 512 bytes.
const LONGEST_INITIAL_RESPONSE: usize = 512 - "AUTH PLAIN \r\n".len();

/// It has no `Debug`, so that no log line can show it.
#[derive(Clone, PartialEq)]
pub struct Login {
    pub user: BString,
    password: BString,
}

impl Login {
    pub fn new(user: &[u8], password: &[u8]) -> Self {
        Self { user: user.into(), password: password.into() }
    }

    /// Any refusal defers: the fault is this site's, and the mail waits for it to be mended.
    pub async fn present(&self, connection: &mut Connection) -> Result<(), Outcome> {
        let (plain, password) =
            (base64(&[b"\0", &self.user[..], b"\0", &self.password].concat()), base64(&self.password));
        let lines = match connection.extensions {
            offer if offer.auth_plain && plain.len() <= LONGEST_INITIAL_RESPONSE => {
                vec![format!("AUTH PLAIN {plain}")]
            }
            offer if offer.auth_plain => vec!["AUTH PLAIN".into(), plain.clone()],
            offer if offer.auth_login => vec!["AUTH LOGIN".into(), base64(&self.user), password.clone()],
            _ => {
                let ip = connection.address.ip();
                let reason =
                    format_args!("The route has a login, but {ip} offers neither AUTH PLAIN nor AUTH LOGIN.");
                return Err(Outcome::deferral("4.7.4", reason));
            }
        };
        let mut reply = exchange(connection, &lines).await.map_err(|error| connection.lost(&error))?;
        if reply.code == LOGGED_IN {
            return Ok(());
        }
        // Some servers repeat what they were sent, and this text reaches the log and the bounce.
        for secret in [plain.as_bytes(), password.as_bytes(), &self.password] {
            reply.text = reply.text.replace(secret, "[hidden]").into();
        }
        Err(connection.outcome(Verdict::Deferral, "does not like our login", &reply))
    }
}

/// Sends each line for as long as the server asks for more, and returns its last reply.
async fn exchange(connection: &mut Connection, lines: &[String]) -> io::Result<Reply> {
    for line in lines {
        let reply = connection.ask(format!("{line}\r\n").as_bytes()).await?;
        if reply.code != GO_ON {
            return Ok(reply);
        }
    }
    connection.ask(b"*\r\n").await
}

fn base64(bytes: &[u8]) -> String {
    encodify::base64::STANDARD.encode(bytes)
}
