//! Turning a short address into a full one.

use bstr::{BStr, ByteSlice};
use nextmail_mail::Address;
use nextmail_oneshot::Failure;

use crate::InjectSettings;
use crate::tokens::{self, Kind, Token};

pub struct Completion<'a> {
    default_host: Vec<Token<'a>>,
    default_domain: Vec<Token<'a>>,
    plus_domain: Vec<Token<'a>>,
}

impl<'a> Completion<'a> {
    pub fn new(settings: &'a InjectSettings) -> Result<Self, Failure> {
        let suffix = |mark, name: &'a [u8]| match tokens::split(name) {
            Ok(tokens) => Ok([vec![mark], tokens].concat()),
            Err(cause) => {
                Err(Failure::temporary(format!("{:?} is not a host name: {cause}", name.as_bstr())))
            }
        };
        Ok(Self {
            default_host: suffix(Token::AT, &settings.default_host)?,
            default_domain: suffix(Token::DOT, &settings.default_domain)?,
            plus_domain: suffix(Token::DOT, &settings.plus_domain)?,
        })
    }

    pub fn complete<'t>(&self, address: &mut Vec<Token<'t>>)
    where
        'a: 't,
    {
        // `@[]` marks a VERP sender or a double bounce.
        if matches!(address[..], [.., at, host] if at.is(b'@') && host.text == b"[]") {
            return;
        }
        if address.first().is_some_and(|first| first.is(b'@')) {
            let route = address.iter().position(|token| token.is(b':'));
            address.drain(..route.map_or(address.len(), |colon| colon + 1));
        }
        address.pop_if(|last| last.is(b'.'));
        address.pop_if(|last| last.is(b'@'));
        if address.is_empty() {
            return;
        }
        if !address.iter().any(|token| token.is(b'@')) {
            address.extend(&self.default_host);
        }
        if let Some(last) = address.last_mut().filter(|last| last.kind == Kind::Atom)
            && let Some(stem) = last.text.strip_suffix(b"+")
        {
            last.text = stem;
            address.extend(&self.plus_domain);
        }
        let mut host = address.iter().rev().take_while(|token| !token.is(b'@'));
        if !host.any(|token| token.is(b'.') || token.kind == Kind::Literal) {
            address.extend(&self.default_domain);
        }
    }

    /// For an address in the envelope's form, as on a command line.
    pub fn complete_unquoted(&self, address: &[u8]) -> Result<Address, Failure> {
        let address = address.as_bstr();
        match address.rsplit_once_str("@") {
            _ if address.is_empty() => Ok(Address::default()),
            Some((user, host)) => self.complete_parts(user, host),
            None => self.complete_parts(address, b""),
        }
    }

    /// `user` is unquoted, and `host` may be empty.
    pub fn complete_parts(&self, user: &[u8], host: &[u8]) -> Result<Address, Failure> {
        let refuse = |cause| {
            let address = if host.is_empty() { user.into() } else { [user, b"@", host].concat() };
            Failure::permanent(format!("{:?} is not an address: {cause} (#5.1.3)", BStr::new(&address)))
        };
        if user.find_byteset("\r\n").is_some() {
            return Err(refuse("it has a line break"));
        }
        let quoted = [b"\"", &user.replace("\\", "\\\\").replace("\"", "\\\"")[..], b"\""].concat();
        let user = Token { kind: Kind::Quoted, text: &quoted, ..Token::AT };
        let mut address = [vec![user, Token::AT], tokens::split(host).map_err(refuse)?].concat();
        self.complete(&mut address);
        Ok(tokens::unquote(&address))
    }
}
