//! What a run script says, as far as can be told without running it.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use nextmail_control::layout;
use nextmail_system::disk;

use crate::files;

const MOST_BYTES: u64 = 1 << 20;
const MOST_NESTING: usize = 3;
const LONGEST_WORD: usize = 4096;

#[derive(Default)]
pub struct Script {
    /// Without quotes or comments, and with the script's own variables filled in.
    pub words: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

impl Script {
    /// With the files that it sources, the site's `rc` if it runs that, and its `envdir`.
    pub fn read(path: &Path) -> Self {
        let mut script = Self::default();
        script.add(path, path.parent().unwrap_or(path), 0);
        script
    }

    fn add(&mut self, path: &Path, directory: &Path, depth: usize) {
        for word in split(&text_of(path)) {
            let word = self.expand(&word);
            let before = self.words.last().map_or("", |word| files::name_of(Path::new(word)));
            let is_sourced = self.words.last().is_some_and(|word| word == "." || word == "source");
            let is_environment = before == "envdir" || before == "-e" && self.mentions("chpst");
            let named = directory.join(&word);
            if let Some((name, value)) = word.split_once('=').filter(|(name, _)| is_name(name)) {
                self.variables.insert(name.into(), value.into());
            }
            self.words.push(word);
            if is_environment {
                let value = |file: &PathBuf| text_of(file).lines().next().map(String::from);
                let pair = |file: PathBuf| Some((files::name_of(&file).into(), value(&file)?));
                self.variables.extend(files::listing(&named).into_iter().filter_map(pair));
            } else if depth < MOST_NESTING && (is_sourced || files::is_same_file(&named, "rc")) {
                self.add(&named, directory, depth + 1);
            }
        }
    }

    fn expand(&self, word: &str) -> String {
        let mut pieces = word.split('$');
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let plain_end = piece.find(|c| !is_in_name(c)).unwrap_or(piece.len());
            let braced = piece.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let (name, rest) = braced.unwrap_or(piece.split_at(plain_end));
            match self.variables.get(name).filter(|value| expanded.len() + value.len() < LONGEST_WORD) {
                Some(value) => expanded.extend([value, rest]),
                None => expanded.extend(["$", piece]),
            }
        }
        expanded
    }

    pub fn mentions(&self, program: &str) -> bool {
        self.words.iter().any(|word| files::name_of(Path::new(word)) == program)
    }

    /// Whether it runs this site's copy of a program, by its path or by way of `PATH`.
    pub fn runs(&self, program: &str) -> bool {
        let ours = Path::new(layout::BIN).join(program);
        let is_ours = |path: &Path| path.is_absolute() && files::is_same_file(path, &ours);
        let search = self.variables.get("PATH").map_or("/usr/sbin:/usr/bin", String::as_str);
        self.words.iter().map(Path::new).filter(|word| files::name_of(word) == program).any(|word| {
            is_ours(word) || search.split(':').any(|directory| is_ours(&Path::new(directory).join(word)))
        })
    }
}

fn text_of(path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = disk::open_without_waiting(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes));
    bytes.to_str_lossy().into()
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_in_name)
}

/// A command substitution stays within its word.
fn split(text: &str) -> Vec<String> {
    let (mut words, mut word, mut closer) = (Vec::new(), None::<String>, None);
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match c {
            '\\' if closer != Some('\'') => chars
                .next()
                .filter(|&c| c != '\n')
                .into_iter()
                .for_each(|c| word.get_or_insert_default().push(c)),
            _ if closer == Some(c) => closer = None,
            _ if closer.is_some() => word.get_or_insert_default().push(c),
            '"' | '\'' | '`' => closer = Some(c),
            '(' if word.as_ref().is_some_and(|word| word.ends_with('$')) => closer = Some(')'),
            '#' if word.is_none() => _ = chars.find(|&c| c == '\n'),
            _ if c.is_whitespace() || ";|&()".contains(c) => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    words
}
