//! Talks to the toolbox, the daemon in a Daytona sandbox. Each toolbox has its own address and token.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Response;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use tokio::time::Instant;

use super::client::{Daytona, LONG_POLL_MS, Sandbox, Toolbox};
use crate::sandbox::remote::provider::{CommandOutput, Fault};
use crate::sandbox::remote::rest::{self, Call, Failure, Token};

const PLACEHOLDERS: [&str; 2] = ["{sandbox_id}", "{sandboxId}"];
const USUAL_TOKEN_LIFE: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Process {
    id: String,
    state: String,
    exit_code: Option<i64>,
    logs: Option<Logs>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Exit {
    exit_code: Option<i64>,
    reason: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Logs {
    frames: Vec<Frame>,
    eof: bool,
    next_cursor: String,
    truncated_head: bool,
}

#[derive(Deserialize)]
struct Frame {
    channel: String,
    data: String,
}

fn token_lifetime(expires_at: Option<&str>) -> Duration {
    let left = |end: jiff::Timestamp| end.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default();
    expires_at.and_then(|end| end.parse().ok()).map_or(USUAL_TOKEN_LIFE, left)
}

fn toolbox_url(proxy: &str, id: &str) -> String {
    let proxy = proxy.trim_end_matches('/');
    match PLACEHOLDERS.iter().find(|placeholder| proxy.contains(*placeholder)) {
        Some(placeholder) => proxy.replace(placeholder, id),
        None => format!("{proxy}/{id}"),
    }
}

/// Returns the request that starts a shell command as root. `stdin` is `open` or `closed`.
pub(super) fn process_body(command: &str, stdin: &str) -> Json {
    json!({
        "kind": "exec",
        "argv": ["sh", "-c", command],
        "cwd": "/",
        "user": "root",
        "stdin": stdin,
        "keepLogs": "on_exit_ttl",
    })
}

impl Daytona {
    /// Records a sandbox's toolbox and returns it. Returns `None` if the sandbox has no toolbox address.
    pub(super) fn register_toolbox(&self, sandbox: &Sandbox) -> Option<Arc<Toolbox>> {
        let lifetime = token_lifetime(sandbox.access_token_expires_at.as_deref());
        let token = sandbox.access_token.clone().map(|token| (token, lifetime));
        let base = toolbox_url(sandbox.toolbox_proxy_url.as_ref().filter(|url| !url.is_empty())?, &sandbox.id);
        let toolbox = Arc::new(Toolbox { base, token: Token::of(token) });
        self.toolboxes().insert(sandbox.id.clone(), toolbox.clone());
        Some(toolbox)
    }

    async fn fetch_token(&self, id: &str) -> Result<(String, Duration), Failure> {
        #[derive(Deserialize)]
        struct Minted {
            access_token: String,
            expires_at: Option<String>,
        }
        let call = Call::post_json(self.url(&format!("sandboxes/{id}/access-token")), json!({}));
        let minted: Minted = self.send_for_json(call).await?;
        Ok((minted.access_token, token_lifetime(minted.expires_at.as_deref())))
    }

    /// Sends the request that `call` builds from the toolbox's address.
    pub(super) async fn send_to_toolbox(&self, id: &str, call: impl FnOnce(&str) -> Call) -> Result<Response, Failure> {
        let known = self.toolboxes().get(id).cloned();
        let toolbox = match known {
            Some(toolbox) => toolbox,
            None => {
                let sandbox = Box::pin(self.send_for_json(self.get_sandbox_call(id))).await?;
                // The failure has a status so that the caller checks whether the sandbox has ended.
                let lacking = || Failure { status: 200, ..Fault::unclear("the sandbox has no toolbox").into() };
                self.register_toolbox(&sandbox).ok_or_else(lacking)?
            }
        };
        toolbox.token.send(&self.rest, &call(&toolbox.base), || Box::pin(self.fetch_token(id))).await
    }

    pub(super) async fn toolbox_json<T: DeserializeOwned>(
        &self,
        id: &str,
        call: impl FnOnce(&str) -> Call,
    ) -> Result<T, Failure> {
        rest::json(self.send_to_toolbox(id, call).await?).await
    }

    /// Runs a command. The toolbox ends it after `limit`, in case it hangs and nobody is waiting for it any more.
    pub(super) async fn execute(&self, id: &str, command: &str, limit: Duration) -> Result<CommandOutput, Failure> {
        let since = Instant::now();
        let mut body = process_body(command, "closed");
        body["timeoutMs"] = json!(limit.as_secs() * 1000);
        let start = |base: &str| Call::post_json(format!("{base}/processes"), body);
        let process: Process =
            self.toolbox_json(id, |base| start(base).query("waitMs", LONG_POLL_MS).query("logs", "text")).await?;
        let process_call = |base: &str, what| Call::get(format!("{base}/processes/{}/{what}", process.id));
        let mut exit_code = process.exit_code;
        let mut has_ended = process.state == "terminal";
        while !has_ended {
            if since.elapsed() >= limit {
                return Err(Fault::unclear("a short command has not ended").into());
            }
            let exit: Exit =
                self.toolbox_json(id, |base| process_call(base, "wait").query("timeoutMs", 2 * LONG_POLL_MS)).await?;
            exit_code = exit.exit_code;
            has_ended = exit_code.is_some() || exit.reason.is_some_and(|reason| reason != "timed_out");
            if !has_ended {
                rest::pause(since.elapsed(), Duration::from_secs(1)).await;
            }
        }
        let mut page = process.logs;
        let mut cursor = None;
        let mut stdout = String::new();
        let mut stderr = String::new();
        loop {
            let read =
                |base: &str| process_call(base, "logs").query("encoding", "text").query_if("cursor", cursor.as_ref());
            let logs = match page.take() {
                Some(inline) if inline.eof => inline,
                _ => self.toolbox_json(id, read).await?,
            };
            if logs.truncated_head {
                return Err(Fault::unclear("the start of a command's output was evicted").into());
            }
            for frame in &logs.frames {
                let stream = if frame.channel == "stdout" { &mut stdout } else { &mut stderr };
                stream.push_str(&frame.data);
            }
            if logs.eof || logs.frames.is_empty() {
                return Ok(CommandOutput { exit_code: exit_code.unwrap_or(-1), output: stdout + &stderr });
            }
            cursor = Some(logs.next_cursor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_fills_a_placeholder_or_is_appended() {
        assert_eq!(toolbox_url("https://proxy/toolbox/", "a"), "https://proxy/toolbox/a");
        assert_eq!(toolbox_url("https://proxy/{sandbox_id}/toolbox", "a"), "https://proxy/a/toolbox");
        assert_eq!(toolbox_url("https://proxy/{sandboxId}", "a"), "https://proxy/a");
    }
}
