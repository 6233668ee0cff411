//! `qreceipt`.

use nextmail_mail::{Address, Envelope, Origin};
use nextmail_oneshot::Failure;

pub fn run() -> Result<u8, Failure> {
    let [address, ..] = &crate::arguments()[..] else {
        return Err(Failure::permanent("usage: qreceipt address"));
    };
    let (address, sender) = (address.as_encoded_bytes(), Address::new(crate::variable("SENDER")?));
    let (mut is_asked_for, mut reference) = (false, Vec::new());
    let visit = |name: &[u8], value: &[u8], field: &[u8]| {
        if name.eq_ignore_ascii_case(b"message-id") {
            reference = [b"Your ", field].concat();
        } else if name.eq_ignore_ascii_case(b"notice-requested-upon-delivery-to") {
            is_asked_for |= lists(value, address);
        }
    };
    crate::header::read(&mut crate::message()?, visit).map_err(crate::unreadable)?;
    if !is_asked_for || sender.is_null() || sender.is_double_bounce() {
        return Ok(0);
    }
    let quoted = sender.quoted();
    let notice: [&[u8]; 8] = [
        b"From: DELIVERY NOTICE SYSTEM <",
        &quoted,
        b">\nTo: <",
        &quoted,
        b">\nSubject: success notice\n\nYou asked to be told when your message arrived. It has been delivered to\n",
        address,
        b".\n",
        &reference,
    ];
    let envelope = Envelope::new(Address::default(), [sender]);
    crate::forward::queue(Origin::Local, &envelope, &mut &notice.concat()[..])?;
    Ok(0)
}

/// Whether an address list (RFC 5322 §3.4) has `address`, letter for letter once it is unquoted.
fn lists(list: &[u8], address: &[u8]) -> bool {
    let (mut bytes, mut word) = (list.iter().copied(), Vec::new());
    let (mut is_quoted, mut comments, mut follows_gap) = (false, 0usize, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => word.extend(bytes.next().filter(|_| comments == 0)),
            b'"' if is_quoted => is_quoted = false,
            _ if is_quoted => word.push(byte),
            b'(' => comments += 1,
            b')' if comments > 0 => comments -= 1,
            _ if comments > 0 => {}
            b',' | b';' | b'>' if word == address => return true,
            // What stands before the last two is a name.
            b',' | b';' | b'>' | b'<' | b':' => word.clear(),
            _ if byte.is_ascii_whitespace() => follows_gap = true,
            _ => {
                // qmail lets commas be left out.
                let is_joined =
                    [Some(&byte), word.last()].into_iter().flatten().any(|mark| b".@".contains(mark));
                if std::mem::take(&mut follows_gap) && !is_joined {
                    if word == address {
                        return true;
                    }
                    word.clear();
                }
                is_quoted = byte == b'"';
                word.extend((!is_quoted).then_some(byte));
            }
        }
    }
    word == address
}
