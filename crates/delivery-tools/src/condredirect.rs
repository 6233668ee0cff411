//! `condredirect`.

use std::io::Seek;

use nextmail_oneshot::Failure;

pub fn run() -> Result<u8, Failure> {
    let [address, program, arguments @ ..] = &crate::arguments()[..] else {
        return Err(Failure::permanent("usage: condredirect address program [argument...]"));
    };
    if !crate::child::says_yes(program, arguments)? {
        return Ok(0);
    }
    crate::message_file()?
        .rewind()
        .map_err(|error| Failure::temporary(format_args!("cannot rewind the message: {error}")))?;
    crate::forward::send("condredirect", "SENDER", std::slice::from_ref(address))?;
    Ok(99)
}
