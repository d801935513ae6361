//! Opens a two-way stream to a process in a Daytona sandbox.

use async_trait::async_trait;
use reqwest::Response;
use serde_json::{Value as Json, json};

use super::client::{Created, Daytona};
use super::toolbox::process_body;
use crate::sandbox::egress::Connection;
use crate::sandbox::remote::provider::Fault;
use crate::sandbox::remote::rest::events::Event;
use crate::sandbox::remote::rest::stream::{self, RunningCommand};
use crate::sandbox::remote::rest::{Call, Failure};

struct Process {
    daytona: Daytona,
    sandbox: String,
    id: String,
}

impl Daytona {
    pub(super) async fn start_stream(&self, sandbox: &str, command: &str) -> Result<Connection, Failure> {
        let body = process_body(command, "open");
        let Created { id } =
            self.toolbox_json(sandbox, |base| Call::post_json(format!("{base}/processes"), body)).await?;
        Ok(stream::connect(Process { daytona: self.clone(), sandbox: sandbox.to_owned(), id }))
    }
}

impl Process {
    async fn send_input(&self, body: Json) -> Result<(), Failure> {
        let call = |base: &str| Call::post_json(format!("{base}/processes/{}/stdin", self.id), body);
        self.daytona.send_to_toolbox(&self.sandbox, call).await.map(drop)
    }
}

#[async_trait]
impl RunningCommand for Process {
    async fn write(&self, text: &str) -> Result<(), Failure> {
        self.send_input(json!({"data": text, "eof": false})).await
    }

    async fn close_input(&self) -> Result<(), Failure> {
        self.send_input(json!({"data": "", "eof": true})).await
    }

    async fn follow(&self) -> Result<Response, Failure> {
        let call = |base: &str| {
            let call = Call::get(format!("{base}/processes/{}/logs", self.id));
            call.query("encoding", "text").query("follow", true).header("accept", "text/event-stream")
        };
        self.daytona.send_to_toolbox(&self.sandbox, call).await
    }

    fn output(Event { name, data }: &Event) -> Result<Option<&str>, Fault> {
        match (name.as_str(), data["channel"].as_str(), data["data"].as_str()) {
            ("log", Some("stdout"), Some(text)) => Ok(Some(text)),
            ("log", Some("stdout") | None, _) => Err(Fault::unclear("it sent a frame that cannot be read")),
            // The toolbox warns when it has evicted output that was not yet sent.
            ("warning" | "error", ..) => Err(Fault::unclear(format!("it lost output: {}", data["message"]))),
            ("eof", ..) => Ok(None),
            _ => Ok(Some("")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_standard_output_is_passed_on_and_a_gap_ends_the_stream() {
        let output = |name: &str, data| {
            Process::output(&Event { name: name.into(), data }).map(|text| text.map(str::to_owned)).ok()
        };
        assert_eq!(output("log", json!({"channel": "stdout", "data": "a\n"})), Some(Some("a\n".into())));
        assert_eq!(output("log", json!({"channel": "stderr", "data": "a\n"})), Some(Some(String::new())));
        assert_eq!(output("eof", json!({})), Some(None));
        assert_eq!(output("log", Json::Null), None);
        assert_eq!(output("warning", json!({"message": "evicted"})), None);
    }
}
