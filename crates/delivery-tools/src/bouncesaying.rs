//! `bouncesaying`.

use std::io::{self, Write};

use nextmail_oneshot::Failure;

pub fn run() -> Result<u8, Failure> {
    let [text, command @ ..] = &crate::arguments()[..] else {
        return Err(Failure::permanent("usage: bouncesaying text [program [argument...]]"));
    };
    if let [program, arguments @ ..] = command
        && !crate::child::says_yes(program, arguments)?
    {
        return Ok(0);
    }
    let _ = io::stderr().write_all(&[text.as_encoded_bytes(), b"\n"].concat());
    Ok(100)
}
