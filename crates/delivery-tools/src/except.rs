//! `except`.

use nextmail_oneshot::Failure;

pub fn run() -> Result<u8, Failure> {
    let [program, arguments @ ..] = &crate::arguments()[..] else {
        return Err(Failure::permanent("usage: except program [argument...]"));
    };
    Ok(if crate::child::says_yes(program, arguments)? { 100 } else { 0 })
}
