//! What a run script says, as far as can be told without running it.

use std::collections::{BTreeMap, BTreeSet};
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
    /// The names that reach the programs that it runs.
    pub exported: BTreeSet<String>,
    /// After `set -a`.
    exports_all: bool,
}

impl Script {
    /// With the files that it sources, the site's `rc` if it runs that, and its `envdir`.
    pub fn read(path: &Path) -> Self {
        let mut script = Self::default();
        script.add(path, path.parent().unwrap_or(path), 0);
        script
    }

    fn add(&mut self, path: &Path, directory: &Path, depth: usize) {
        for command in split(&text_of(path)) {
            self.note_exports(&command);
            self.add_command(command, directory, depth);
        }
    }

    fn note_exports(&mut self, command: &[String]) {
        let is_keyword = |word: &&str| ["then", "else", "do", "{"].contains(word);
        let words: Vec<_> = command.iter().map(String::as_str).skip_while(is_keyword).collect();
        let (prefix, rest) =
            words.split_at(words.iter().take_while(|word| assignment(word).is_some()).count());
        let exported: Vec<_> = match rest {
            [] if !self.exports_all => return,
            ["set", options @ ..] => {
                self.exports_all |= options
                    .iter()
                    .any(|word| word.starts_with('-') && word.contains('a') || *word == "allexport");
                return;
            }
            ["export", names @ ..] => {
                names.iter().filter_map(|word| word.split('=').next()).filter(|name| is_name(name)).collect()
            }
            _ => {
                let given_to_env = rest.iter().skip_while(|word| files::name_of(Path::new(word)) != "env");
                prefix.iter().chain(given_to_env).filter_map(|word| Some(assignment(word)?.0)).collect()
            }
        };
        self.exported.extend(exported.into_iter().map(String::from));
    }

    fn add_command(&mut self, command: Vec<String>, directory: &Path, depth: usize) {
        for word in command {
            let word = self.expand(&word);
            let before = self.words.last().map_or("", |word| files::name_of(Path::new(word)));
            let is_sourced = self.words.last().is_some_and(|word| word == "." || word == "source");
            let is_environment = before == "envdir" || before == "-e" && self.mentions("chpst");
            let named = directory.join(&word);
            if let Some((name, value)) = assignment(&word) {
                self.variables.insert(name.into(), value.into());
            }
            self.words.push(word);
            if is_environment {
                let value = |file: &PathBuf| text_of(file).lines().next().map(String::from);
                let pair = |file: PathBuf| Some((files::name_of(&file).into(), value(&file)?));
                let found: BTreeMap<String, String> =
                    files::listing(&named).into_iter().filter_map(pair).collect();
                self.exported.extend(found.keys().filter(|name| is_name(name)).cloned());
                self.variables.extend(found);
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
        let ours = layout::in_bin(program);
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

fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| is_name(name))
}

/// The words of each command. A command substitution stays within its word.
fn split(text: &str) -> Vec<Vec<String>> {
    let mut commands = Vec::new();
    let (mut words, mut word, mut closer) = (Vec::new(), None::<String>, None);
    let mut chars = text.chars().peekable();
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
            '#' if word.is_none() => while chars.next_if(|&c| c != '\n').is_some() {},
            _ if "\n;|&()".contains(c) => commands.push(words.drain(..).chain(word.take()).collect()),
            _ if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    commands.push(words);
    commands
}
