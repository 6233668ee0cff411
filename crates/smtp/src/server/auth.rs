//! AUTH (RFC 4954) with PLAIN, LOGIN and CRAM-MD5. The caller judges the credentials.

use std::fmt;

use bstr::{BString, ByteSlice};
use encodify::base64::{Base64, Padding, STANDARD};
use nextmail_mail::Address;

use super::{Action, Reply, Session, Tls};

const MOST_FAILED_LOGINS: u32 = 5;

/// Some devices leave out the padding.
const RESPONSES: Base64 = STANDARD.with_padding(Padding::Optional);

#[derive(Clone, Copy, PartialEq)]
pub enum Mechanism {
    Login,
    Plain,
    CramMd5,
}

pub struct AuthOffer {
    pub mechanisms: &'static [Mechanism],
    pub needs_tls: bool,
    pub is_compulsory: bool,
    pub sender_must_be_login: bool,
    /// These two make the challenges of CRAM-MD5. The number must be random.
    pub host: BString,
    pub nonce: u64,
}

/// No field has a NUL byte.
#[derive(PartialEq)]
pub struct Credentials {
    pub login: BString,
    /// With a challenge, this is the digest in hex.
    pub password: BString,
    pub challenge: Option<BString>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LoginVerdict {
    Right,
    Wrong,
    CannotTell,
}

pub(super) struct Auth {
    offer: AuthOffer,
    awaited: Option<Awaited>,
    login: Option<BString>,
    challenges: u64,
    failures: u32,
}

/// What the client's next line holds.
pub(super) enum Awaited {
    Plain,
    Name,
    Password { login: BString },
    Digest { challenge: BString },
}

impl Mechanism {
    fn name(self) -> &'static str {
        match self {
            Self::Login => "LOGIN",
            Self::Plain => "PLAIN",
            Self::CramMd5 => "CRAM-MD5",
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("login", &self.login).finish_non_exhaustive()
    }
}

impl Session {
    pub fn offer_auth(&mut self, offer: AuthOffer) {
        self.auth = Some(Box::new(Auth { offer, awaited: None, login: None, challenges: 0, failures: 0 }));
    }

    /// The name that the client has proved.
    pub fn login(&self) -> Option<&BString> {
        self.auth.as_ref()?.login.as_ref()
    }

    pub fn login_checked(&mut self, credentials: Credentials, verdict: LoginVerdict) -> Option<Action> {
        let auth = self.auth.as_mut()?;
        auth.failures += u32::from(verdict == LoginVerdict::Wrong);
        match verdict {
            LoginVerdict::Right => {
                auth.login = Some(credentials.login);
                self.answer(235, "2.7.0", "Logged in")
            }
            _ if auth.failures >= MOST_FAILED_LOGINS => {
                self.hang_up(Reply::new(421, "4.7.0", "Too many failed logins"))
            }
            LoginVerdict::Wrong => self.answer(535, "5.7.8", "The name or the password is wrong"),
            LoginVerdict::CannotTell => {
                self.answer(454, "4.7.0", "The login cannot be checked now; try again later")
            }
        }
    }

    pub(super) fn forget_login(&mut self) {
        self.auth.iter_mut().for_each(|auth| auth.login = None);
    }

    pub(super) fn take_awaited_response(&mut self) -> Option<Awaited> {
        self.auth.as_mut()?.awaited.take()
    }

    /// For the reply to EHLO.
    pub(super) fn auth_lines(&self) -> String {
        let usable = self.auth.as_ref().filter(|auth| !auth.offer.needs_tls || self.tls == Tls::Active);
        usable.map_or_else(String::new, |auth| {
            let names: Vec<_> = auth.offer.mechanisms.iter().map(|mechanism| mechanism.name()).collect();
            format!("250-AUTH {}\r\n", names.join(" "))
        })
    }

    pub(super) fn check_sender(&self, sender: &Address) -> Result<(), Reply> {
        let Some(Auth { offer, login, .. }) = self.auth.as_deref() else { return Ok(()) };
        match login {
            None if offer.is_compulsory => Err(Reply::new(530, "5.7.0", "Log in first")),
            Some(login)
                if offer.sender_must_be_login && Address::new(login.to_vec()).key() != sender.key() =>
            {
                Err(Reply::new(553, "5.7.1", "The sender must be the name that you logged in with"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn auth(&mut self, argument: &[u8]) -> Option<Action> {
        let (name, initial) = argument.split_once_str(" ").unwrap_or((argument, b""));
        let Auth { offer, login, challenges, .. } = &mut **self.auth.as_mut()?;
        if login.is_some() || self.transaction.is_some() {
            return self.complain(Reply::new(503, "5.5.1", "AUTH comes once, and before MAIL"));
        }
        if offer.needs_tls && self.tls != Tls::Active {
            return self.complain(Reply::new(538, "5.7.11", "AUTH needs TLS"));
        }
        let mechanism = offer.mechanisms.iter().find(|one| name.eq_ignore_ascii_case(one.name().as_bytes()));
        let awaited = match mechanism {
            None => return self.complain(Reply::new(504, "5.5.4", "That mechanism is not offered")),
            Some(Mechanism::Plain) => Awaited::Plain,
            Some(Mechanism::Login) => Awaited::Name,
            Some(Mechanism::CramMd5) if !initial.is_empty() => {
                return self.complain(Reply::new(501, "5.7.0", "CRAM-MD5 takes no initial response"));
            }
            Some(Mechanism::CramMd5) => {
                *challenges += 1;
                let number = offer.nonce.wrapping_add(*challenges);
                Awaited::Digest { challenge: format!("<{number}.{}@{}>", self.now, offer.host).into() }
            }
        };
        match initial.trim_ascii() {
            b"" => self.prompt(awaited),
            b"=" => self.auth_response(awaited, b""),
            initial => self.auth_response(awaited, initial),
        }
    }

    fn prompt(&mut self, awaited: Awaited) -> Option<Action> {
        // Outlook knows only these two prompts for LOGIN.
        let prompt: &[u8] = match &awaited {
            Awaited::Plain => b"",
            Awaited::Name => b"Username:",
            Awaited::Password { .. } => b"Password:",
            Awaited::Digest { challenge } => challenge,
        };
        self.output.extend(format!("334 {}\r\n", STANDARD.encode(prompt)).bytes());
        self.auth.as_mut()?.awaited = Some(awaited);
        None
    }

    pub(super) fn auth_response(&mut self, awaited: Awaited, line: &[u8]) -> Option<Action> {
        if line == b"*" {
            return self.answer(501, "5.7.0", "The login is cancelled");
        }
        let Ok(response) = RESPONSES.decode(line) else {
            return self.complain(Reply::new(501, "5.5.2", "The response is not base64"));
        };
        let fields = match &awaited {
            Awaited::Name => return self.prompt(Awaited::Password { login: response.into() }),
            Awaited::Password { login } => Some((&login[..], &response[..])),
            // The identity to act as comes first. It is passed over: the client is who it proves to be.
            Awaited::Plain => response.split_once_str("\0").and_then(|(_, rest)| rest.split_once_str("\0")),
            Awaited::Digest { .. } => response
                .rsplit_once_str(" ")
                .filter(|(_, digest)| digest.len() == 32 && digest.iter().all(u8::is_ascii_hexdigit)),
        };
        let is_usable = |field: &[u8]| !field.is_empty() && !field.contains(&0);
        let Some((login, password)) =
            fields.filter(|(login, password)| is_usable(login) && is_usable(password))
        else {
            return self.complain(Reply::new(501, "5.5.2", "The response holds no name and password"));
        };
        let (login, password) = (login.into(), password.into());
        let challenge = if let Awaited::Digest { challenge } = awaited { Some(challenge) } else { None };
        Some(Action::CheckLogin(Credentials { login, password, challenge }))
    }
}
