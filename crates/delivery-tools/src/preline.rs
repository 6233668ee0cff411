//! `preline`.

use std::ffi::OsString;
use std::io::{self, Read};
use std::process::Stdio;

use lexopt::Arg::{Short, Value};
use nextmail_oneshot::Failure;

use crate::child;

const USAGE: &str = "usage: preline [-frd] program [argument...]";

pub fn run() -> Result<u8, Failure> {
    let mut lines = [('f', "UFLINE", true), ('r', "RPLINE", true), ('d', "DTLINE", true)];
    let mut parser = nextmail_oneshot::options();
    let program = loop {
        match parser.next()? {
            Some(Value(program)) => break program,
            Some(Short(letter)) => {
                let line = lines.iter_mut().find(|(option, ..)| option.eq_ignore_ascii_case(&letter));
                let (.., is_wanted) = line.ok_or_else(|| Failure::permanent(USAGE))?;
                *is_wanted = letter.is_ascii_uppercase();
            }
            _ => return Err(Failure::permanent(USAGE)),
        }
    };
    let arguments: Vec<OsString> = parser.raw_args()?.collect();
    let mut head = Vec::new();
    for (_, name, is_wanted) in lines {
        head.extend(crate::variable(name)?.into_iter().filter(|_| is_wanted));
    }

    let mut message = head.chain(crate::message()?);
    let mut running = child::start(&program, &arguments, Stdio::piped)?;
    let mut pipe = running.stdin.take().expect("it was started with a pipe");
    match io::copy(&mut message, &mut pipe) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            // Before the pipe closes, or the program would take a part for the whole message.
            running.kill()?;
            running.wait()?;
            return Err(crate::unreadable(error));
        }
        // A program need not read to the end.
        _ => drop(pipe),
    }
    child::wait(running, &program)
}
