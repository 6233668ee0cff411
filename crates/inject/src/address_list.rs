//! Finding the addresses in a field, and writing the field again with each one completed.
//!
//! Scripts lean on qmail's leniency: commas may be left out, and nothing has to look like an address.
//! A field is read from its end, since only a later `<` or `:` shows that words were a name.

use nextmail_mail::Address;

use crate::completion::Completion;
use crate::tokens::{self, Gap, Kind, Token, Unparsable};

/// RFC 5322 §2.1.1.
const WIDTH: usize = 78;

pub struct Rewritten {
    /// The last comes first. In an unparsable field, those from the fault on.
    pub addresses: Vec<Address>,
    /// The whole field, folded.
    pub field: Result<Vec<u8>, Unparsable>,
}

pub fn rewrite(name: &[u8], value: &[u8], completion: &Completion<'_>) -> Rewritten {
    let mut list = List {
        completion,
        unread: Vec::new(),
        reversed: Vec::new(),
        addresses: Vec::new(),
        needs_comma: false,
    };
    let read = tokens::split(value).and_then(|tokens| {
        list.unread = tokens;
        list.read()
    });
    Rewritten { field: read.map(|()| fold(name, list.reversed.iter().rev())), addresses: list.addresses }
}

struct List<'a, 'c> {
    completion: &'c Completion<'a>,
    unread: Vec<Token<'a>>,
    /// The new field, from its end.
    reversed: Vec<Token<'a>>,
    addresses: Vec<Address>,
    /// A bare address has just been read, and no comma before it yet.
    needs_comma: bool,
}

impl<'a> List<'a, '_> {
    fn read(&mut self) -> Result<(), Unparsable> {
        let mut in_group = false;
        while let Some(&last) = self.unread.last() {
            match last.kind {
                Kind::Comment => self.keep_last(),
                Kind::Mark(b',') => {
                    self.needs_comma = false;
                    self.keep_last();
                }
                Kind::Mark(b';') if in_group => return Err("a semicolon stands where a comma should"),
                Kind::Mark(b';') => {
                    in_group = true;
                    self.separate();
                    self.keep_last();
                }
                Kind::Mark(b':') if !in_group => return Err("a group does not end in a semicolon"),
                Kind::Mark(b':') => {
                    (in_group, self.needs_comma) = (false, false);
                    self.keep_last();
                    self.keep_name(|before| !before[before.len() - 1].is(b','));
                }
                Kind::Mark(b'>') => self.bracketed_address()?,
                _ => self.bare_address(),
            }
        }
        Ok(())
    }

    fn bracketed_address(&mut self) -> Result<(), Unparsable> {
        self.separate();
        self.keep_last();
        let opening = self.unread.iter().rposition(|token| token.is(b'<'));
        let address = self.unread.split_off(opening.map_or(0, |index| index + 1));
        // Even with no `<`, since `joe@example.org>` gets its mail from qmail.
        self.add(address);
        opening.ok_or("a > closes nothing")?;
        self.keep_last();
        self.keep_name(|before| match before {
            [.., at, last] if last.kind == Kind::Literal => !at.is(b'@'),
            [.., last] => !last.is_mark() || last.is(b'.') || last.is(b'@'),
            [] => false,
        });
        Ok(())
    }

    /// It reaches back to punctuation of the list, or to two words in a row. Its comments move behind it.
    fn bare_address(&mut self) {
        self.separate();
        let mut address: Vec<Token<'a>> = Vec::new();
        while let Some(&token) = self.unread.last() {
            match token.kind {
                Kind::Comment => self.reversed.push(token),
                Kind::Mark(b',' | b';' | b':' | b'>') => break,
                _ if !token.is_mark() && address.last().is_some_and(|next| !next.is_mark()) => break,
                _ => address.push(token),
            }
            self.unread.pop();
        }
        address.reverse();
        self.add(address);
        self.needs_comma = true;
    }

    fn add(&mut self, mut address: Vec<Token<'a>>) {
        self.completion.complete(&mut address);
        self.addresses.push(tokens::unquote(&address));
        self.reversed.extend(address.iter().rev());
    }

    fn separate(&mut self) {
        self.reversed.extend(std::mem::take(&mut self.needs_comma).then_some(Token::COMMA));
    }

    fn keep_last(&mut self) {
        self.reversed.extend(self.unread.pop());
    }

    /// `ends_in_name` is shown what is still unread.
    fn keep_name(&mut self, ends_in_name: impl Fn(&[Token<'a>]) -> bool) {
        while let Some(&last) = self.unread.last().filter(|_| ends_in_name(&self.unread)) {
            self.reversed.push(Token { in_name: true, ..last });
            self.unread.pop();
        }
    }
}

/// Lines break after commas, and where the author broke them, but only to stay within [`WIDTH`].
fn fold<'t, 'a: 't>(name: &[u8], tokens: impl Iterator<Item = &'t Token<'a>>) -> Vec<u8> {
    let (mut field, mut piece) = (Vec::new(), [name, b":"].concat());
    let mut line_start = 0;
    let mut place = |piece: &mut Vec<u8>| {
        if !field.is_empty() && field.len() - line_start + piece.len() > WIDTH {
            line_start = field.len() + 1;
            field.extend_from_slice(b"\n ");
        }
        field.append(piece);
    };
    let mut previous: Option<&Token<'_>> = None;
    for token in tokens {
        if previous.is_none_or(|previous| has_space_between(previous, token)) {
            if previous.is_some_and(|previous| previous.is(b',') || token.gap == Gap::Fold) {
                place(&mut piece);
            }
            piece.push(b' ');
        }
        piece.extend_from_slice(token.text);
        previous = Some(token);
    }
    place(&mut piece);
    field.push(b'\n');
    field
}

fn has_space_between(left: &Token<'_>, right: &Token<'_>) -> bool {
    if left.in_name && right.in_name {
        return right.gap != Gap::None;
    }
    left.is(b',') || left.is(b':') || right.is(b'<') || !left.is_mark() && !right.is_mark()
}
