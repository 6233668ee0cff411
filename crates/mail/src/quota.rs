//! The limit on a mailbox, in Maildir++ notation.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub bytes: u64,
    pub messages: u64,
}

impl Quota {
    /// Reads `10485760S,1000C`, either half alone, or a size such as `500M` or `2 GB` (powers of 1024).
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_uppercase();
        let mut quota = Self::default();
        if text == "NONE" || text == "NOQUOTA" {
            return Some(quota);
        }
        let mut seen = [false; 2];
        for part in text.split(',').map(str::trim) {
            let (digits, unit) =
                part.split_at(part.find(|c: char| !c.is_ascii_digit()).unwrap_or(part.len()));
            let number: u64 = digits.parse().ok()?;
            let unit = unit.trim();
            // "1,5G" is a decimal comma, not two sizes.
            if std::mem::replace(&mut seen[usize::from(unit == "C")], true) {
                return None;
            }
            let shift = match unit {
                "C" => {
                    quota.messages = number;
                    continue;
                }
                "" | "S" | "B" => 0,
                "K" | "KB" | "KIB" => 10,
                "M" | "MB" | "MIB" => 20,
                "G" | "GB" | "GIB" => 30,
                "T" | "TB" | "TIB" => 40,
                _ => return None,
            };
            quota.bytes = number.checked_mul(1 << shift)?;
        }
        Some(quota).filter(|quota| i64::try_from(quota.bytes.max(quota.messages)).is_ok())
    }

    pub fn is_unlimited(self) -> bool {
        self == Self::default()
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.bytes, self.messages) {
            (bytes, 0) => write!(f, "{bytes}S"),
            (0, messages) => write!(f, "{messages}C"),
            (bytes, messages) => write!(f, "{bytes}S,{messages}C"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_counts_are_read_and_doubtful_ones_refused() {
        assert_eq!(Quota::parse("1000C,10485760S\r"), Some(Quota { bytes: 10 << 20, messages: 1000 }));
        assert_eq!(Quota::parse("2 gb"), Some(Quota { bytes: 2 << 30, messages: 0 }));
        assert_eq!(Quota::parse("NOQUOTA"), Some(Quota::default()));
        for bad in ["", "1.5G", "1,5G", "-1", "lots", "99999999999T"] {
            assert_eq!(Quota::parse(bad), None, "{bad}");
        }
    }
}
