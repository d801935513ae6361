//! Puts rendered values into a shell command so that they stay data.
//!
//! Wrapping a value in single quotes is not enough: inside the author's own double quotes, or in a
//! here-document, they protect nothing. So a value with special characters is assigned to a
//! variable ahead of the command, and only a reference to it is written in place. If the scan below
//! misjudges the place, the text may come out wrong, but it is never run.

use std::fmt::Write;

/// Surrounds each value. No command can hold it.
const MARK: char = '\0';

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "a value with special characters cannot go into a quoted here-document; remove the quotes around its delimiter"
)]
pub struct QuotedHeredoc;

pub fn mark(value: &str) -> String {
    format!("{MARK}{}{MARK}", value.replace(MARK, ""))
}

#[derive(Clone, PartialEq)]
enum Place {
    /// Unquoted: at the top, or inside parentheses.
    Bare,
    Single,
    Double,
    Comment,
    Heredoc {
        end: String,
        expands: bool,
    },
}

/// Replaces the marked values in a command.
pub fn quote(marked: &str) -> Result<String, QuotedHeredoc> {
    let (mut prelude, mut command) = (String::new(), String::new());
    let mut scan = Scan::default();
    for (index, part) in marked.split(MARK).enumerate() {
        let is_plain = !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:@%+,".contains(c));
        if index % 2 == 0 || is_plain {
            scan.read(part);
            command.push_str(part);
            continue;
        }
        let name = format!("_value{}", index / 2);
        let _ = write!(prelude, "{name}='{}'; ", part.replace('\'', r"'\''"));
        let _ = match scan.places.last().unwrap_or(&Place::Bare) {
            Place::Bare | Place::Comment => write!(command, "\"${{{name}}}\""),
            Place::Single => write!(command, "'\"${{{name}}}\"'"),
            Place::Double | Place::Heredoc { expands: true, .. } => write!(command, "${{{name}}}"),
            Place::Heredoc { expands: false, .. } => return Err(QuotedHeredoc),
        };
        scan.line.push('$');
    }
    Ok(prelude + &command)
}

/// Follows the shell's quoting through a command.
#[derive(Default)]
struct Scan {
    places: Vec<Place>,
    /// A here-document that begins on the next line.
    pending: Option<Place>,
    line: String,
}

impl Scan {
    fn read(&mut self, text: &str) {
        let mut chars = text.char_indices();
        while let Some((at, c)) = chars.next() {
            let place = self.places.last().unwrap_or(&Place::Bare);
            match (place, c) {
                (Place::Heredoc { end, .. }, '\n') if self.line.trim_start_matches('\t') == end => {
                    drop(self.places.pop())
                }
                (Place::Bare | Place::Double, '\\') => drop(chars.next()),
                (Place::Single, '\'') | (Place::Double, '"') | (Place::Bare, ')') => drop(self.places.pop()),
                (Place::Bare, '\'') => self.places.push(Place::Single),
                (Place::Bare, '"') => self.places.push(Place::Double),
                (Place::Bare, '(') => self.places.push(Place::Bare),
                (Place::Double, '(') if self.line.ends_with('$') => self.places.push(Place::Bare),
                (Place::Bare, '#') if self.line.is_empty() || self.line.ends_with([' ', '\t']) => {
                    self.places.push(Place::Comment)
                }
                (Place::Bare, '<') if !self.line.ends_with('<') => {
                    self.pending = heredoc(&text[at..]).or(self.pending.take())
                }
                (Place::Bare | Place::Comment, '\n') => {
                    self.places.pop_if(|place| *place == Place::Comment);
                    self.places.extend(self.pending.take());
                }
                _ => {}
            }
            if c == '\n' { self.line.clear() } else { self.line.push(c) }
        }
    }
}

fn heredoc(text: &str) -> Option<Place> {
    let after = text.strip_prefix("<<")?.trim_start_matches(['-', ' ']);
    let word = after.split(|c: char| c.is_whitespace() || ";|&<>()".contains(c)).next()?;
    let end = word.replace(['\'', '"', '\\'], "");
    end.starts_with(|c: char| c.is_alphabetic() || c == '_').then(|| Place::Heredoc { expands: end == word, end })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_text_in_every_place() {
        let value = "a  'b\" $(echo ran) `echo ran` \\ * ;\nEOF\n$HOME";
        for (template, expected) in [
            ("printf %s @", "@"),
            ("printf %s \"<@>\"", "<@>"),
            ("printf %s '<@>'", "<@>"),
            ("printf %s \"$(printf %s @)\"'@'", "@@"),
            ("# it's a note\nprintf %s \\\"@", "\"@"),
            ("cat <<EOF\nit's @\nEOF\nprintf %s @", "it's @\n@"),
            ("cat <<'EOF'\n\"\nEOF\nprintf %s @", "\"\n@"),
        ] {
            let command = quote(&template.replace('@', &mark(value))).unwrap();
            let output = std::process::Command::new("sh").args(["-c", &command]).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), expected.replace('@', value), "{template}");
        }
    }

    #[test]
    fn plain_values_are_written_in_place() {
        assert_eq!(quote(&format!("cat <<'E'\n{}\nE", mark("a/b-1.0"))).unwrap(), "cat <<'E'\na/b-1.0\nE");
        assert_eq!(quote(&format!("cat <<'E'\n{}\nE", mark("a b"))), Err(QuotedHeredoc));
    }
}
