//! The lines of a `.qmail` file.

use bstr::ByteSlice;
use nextmail_mail::Outcome;

#[derive(Debug, PartialEq)]
pub enum Instruction<'a> {
    Maildir(&'a [u8]),
    Mbox(&'a [u8]),
    Program(&'a [u8]),
    Forward(&'a [u8]),
}

/// An error stands where its line does: the lines before it are carried out first, as in qmail.
pub fn parse(text: &[u8], mut forwards_only: bool) -> impl Iterator<Item = Result<Instruction<'_>, Outcome>> {
    // A command may hold a CR, so that ends lines only in a file that has no LF.
    let line_end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    text.split(move |&byte| byte == line_end).enumerate().filter_map(move |(index, line)| {
        let line = line.trim_end_with(char::is_whitespace);
        let instruction = match line {
            [] if index == 0 => {
                return Some(Err(Outcome::deferral("4.2.1", "The first line of the .qmail file is blank.")));
            }
            [] | [b'#', ..] => return None,
            [b'+', option @ ..] => {
                forwards_only |= option == b"list";
                return None;
            }
            [b'.' | b'/', .., b'/'] | [b'/'] => Instruction::Maildir(line),
            [b'.' | b'/', ..] => Instruction::Mbox(line),
            [b'|', command @ ..] => Instruction::Program(command),
            [b'&', address @ ..] | address => {
                return Some(Ok(Instruction::Forward(address.trim_ascii_start())));
            }
        };
        let refusal =
            || Outcome::deferral("4.7.0", "The .qmail file has the x bit or +list, so it may only forward.");
        Some(if forwards_only { Err(refusal()) } else { Ok(instruction) })
    })
}
