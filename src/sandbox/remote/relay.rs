//! Builds the commands and scripts that drive `relay.sh` in a sandbox, and parses the frames that it prints.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

const SCRIPT: &str = include_str!("relay.sh");
/// The relay's folder, which only root can read. The names of a call's files in it start with the call's id.
pub const FOLDER: &str = "/.evalwright";
/// The most bytes of each stream that one frame holds. `relay.sh` has the same number.
pub const INLINE: usize = 20_000;
/// The most bytes that one downloaded piece of a stream holds. `relay.sh` has the same number.
pub const PIECE: u64 = 8 << 20;

/// The programs that the script needs in an image.
const TOOLS: &str = "bash base64 cat head mv rm setsid sleep tail tar";
/// The programs that can decompress gzip, each with its command. A minimal image may have Python but no `gzip`.
const GUNZIP_COMMANDS: [(&str, &str); 2] = [("gzip", "gzip -d"), ("python3", "python3 -I -m gzip -d")];

/// Returns a command that creates [`FOLDER`] and prints the missing tools, for [`ToolCheck`] to read.
pub fn tool_check_command() -> String {
    let optional = GUNZIP_COMMANDS.map(|(tool, _)| tool).join(" ");
    format!(
        "PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin; mkdir -p -m 700 {FOLDER} || exit; printf evalwright-lacks:; \
         for tool in {TOOLS} {optional}; do command -v $tool >/dev/null || printf ' %s' $tool; done; echo :end"
    )
}

/// What [`probe_command`] prints in a sandbox that can still store a file and run the script.
pub const PROBE_OK: &str = "c291bmQK";

pub fn probe_command() -> String {
    format!(
        "PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin; for tool in {TOOLS}; do command -v $tool >/dev/null || exit 1; done; \
         mkdir -p -m 700 {FOLDER} && head -c 1048576 /dev/zero >{FOLDER}/probe && tar -cf /dev/null {FOLDER}/probe && \
         rm {FOLDER}/probe && setsid bash -c 'echo sound' | cat | tail -n 1 | base64"
    )
}

pub struct ToolCheck {
    pub missing: Vec<String>,
    /// The command that decompresses gzip from its standard input, if the image has one.
    pub gunzip: Option<&'static str>,
}

impl ToolCheck {
    pub fn read(output: &str) -> Option<Self> {
        let lacking = output.split_once("evalwright-lacks:")?.1.split_once(":end")?.0;
        let lacks = |tool: &str| lacking.split_whitespace().any(|name| name == tool);
        let missing = TOOLS.split(' ').filter(|tool| lacks(tool)).map(str::to_owned).collect();
        let gunzip = GUNZIP_COMMANDS.into_iter().find(|(tool, _)| !lacks(tool)).map(|(_, command)| command);
        Some(Self { missing, gunzip })
    }
}

/// One command to run through the script.
pub struct Call<'a> {
    pub argv: &'a [String],
    pub env: Vec<String>,
    pub user: &'a str,
    pub workdir: &'a str,
    /// The paths of earlier calls, whose files the script removes.
    pub finished_calls: &'a [String],
    /// The number of milliseconds after which the script suspends the command, or 0 for no limit.
    pub limit_ms: u128,
}

impl Call<'_> {
    /// Returns the script for this call. The first line holds all of the call's values, secrets included, and the
    /// script removes that line when it starts.
    pub fn script(&self) -> String {
        let list = |words: &[String]| words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ");
        let argv = list(self.argv);
        let env = list(&self.env);
        let finished_calls = list(self.finished_calls);
        let user = quote(self.user);
        let workdir = quote(self.workdir);
        let limit = self.limit_ms;
        format!(
            "define() {{ _own_line=2 _argv=({argv}) _env=({env}) _done=({finished_calls}) _user={user} _workdir={workdir} _limit={limit}; }}\n{SCRIPT}"
        )
    }
}

/// Quotes text as one bash word, in ASCII and on one line.
fn quote(text: &str) -> String {
    let byte = |byte: u8| match byte {
        b' '..=b'~' if !b"'\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    format!("$'{}'", text.bytes().map(byte).collect::<String>())
}

#[derive(Debug, PartialEq)]
pub enum State {
    Unstarted,
    Running,
    Ended(i64),
}

/// The answer to one poll.
#[derive(Debug, PartialEq)]
pub struct Frame {
    pub state: State,
    /// The next bytes of standard output and standard error, or `None` if the service cut the frame short.
    pub streams: Option<[Vec<u8>; 2]>,
}

impl Frame {
    pub fn read(output: &str) -> Option<Self> {
        let (state, rest) = output.split_once("evalwright-frame:")?.1.split_once(':')?;
        let state = match state {
            "unstarted" => State::Unstarted,
            "running" | "cut" => State::Running,
            code => State::Ended(code.parse().ok()?),
        };
        let streams = rest.split_once(":end").and_then(|(both, _)| both.split_once(':'));
        let streams = streams.and_then(|(out, err)| Some([STANDARD.decode(out).ok()?, STANDARD.decode(err).ok()?]));
        Some(Self { state, streams })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_that_was_cut_short_gives_no_output() {
        let whole = "a login banner\nevalwright-frame:3:aGk=:AA==:end\n";
        let streams = Some([b"hi".to_vec(), vec![0]]);
        assert_eq!(Frame::read(whole), Some(Frame { state: State::Ended(3), streams }));
        assert_eq!(Frame::read(&whole[..whole.len() - 3]), Some(Frame { state: State::Ended(3), streams: None }));
        assert_eq!(Frame::read("evalwright-frame:13"), None);
    }
}
