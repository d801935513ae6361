//! A client for Harbor's package registry, which is a Supabase service. It follows the requests of Harbor's own client,
//! and has not been run against the live service.

use std::io::Read;
use std::path::{Component, Path};
use std::sync::LazyLock;

use reqwest::blocking::RequestBuilder;
use serde_json::{Value as Json, json};

use super::Pin;
use super::fetcher::{Fetcher, downloads};
use super::package_settings::Settings;
use super::reference::split_version;
use crate::dataset::{Origin, TaskFolder, TaskId};
use crate::util::diagnostic::Diagnostic;
use crate::util::{http, retry};

const PAGE: usize = 1000;
/// How large a task may be once unpacked.
const MAX_BYTES: u64 = 16 << 30;
const WITH_PACKAGE: &str = "package:package_id!inner(*,org:org_id!inner(name))";

struct Service {
    url: String,
    key: String,
}

impl Service {
    fn new() -> Result<Self, String> {
        static SETTINGS: LazyLock<Result<Settings, String>> = LazyLock::new(Settings::find);
        let Settings { url, key } = SETTINGS.clone()?;
        Ok(Self { url: url.trim_end_matches('/').to_owned(), key })
    }

    fn request(&self, method: reqwest::Method, path: &str) -> Result<RequestBuilder, String> {
        Ok(http::client()?
            .request(method, format!("{}/{path}", self.url))
            .header("apikey", &self.key)
            .bearer_auth(&self.key))
    }

    fn json(request: RequestBuilder) -> Result<Json, String> {
        serde_json::from_str(&retry::text(request)?).map_err(|error| format!("its answer is not JSON: {error}"))
    }

    fn rows(&self, table: &str, query: &[(&str, String)]) -> Result<Vec<Json>, String> {
        match Self::json(self.request(reqwest::Method::GET, &format!("rest/v1/{table}"))?.query(query))? {
            Json::Array(rows) => Ok(rows),
            _ => Err("its answer is not a list".into()),
        }
    }

    /// Looks up a version of a task. Returns JSON null if there is no such version.
    fn task_version(&self, org: &str, name: &str, version: &str) -> Result<Json, String> {
        let request = self
            .request(reqwest::Method::POST, "rest/v1/rpc/resolve_task_version")?
            .header("content-type", "application/json");
        Self::json(request.body(json!({"p_org": org, "p_name": name, "p_ref": version}).to_string()))
    }

    /// Returns the id of a dataset's version, which is given as a digest, a revision number or a tag.
    fn dataset_id(&self, org: &str, name: &str, version: &str) -> Result<Option<String>, String> {
        let (table, columns, column, value) = match version.strip_prefix("sha256:") {
            Some(hash) => ("dataset_version", "*", "content_hash", hash),
            None if version.bytes().all(|byte| byte.is_ascii_digit()) => ("dataset_version", "*", "revision", version),
            None => ("dataset_version_tag", "dataset_version:dataset_version_id(*)", "tag", version),
        };
        let filters = [(column, value), ("package.name", name), ("package.type", "dataset"), ("package.org.name", org)];
        let mut query = vec![("select", format!("{columns},{WITH_PACKAGE}"))];
        query.extend(filters.map(|(column, value)| (column, format!("eq.{value}"))));
        query.push(("limit", "1".into()));
        self.rows(table, &query)?.first().map(|row| field(row.get("dataset_version").unwrap_or(row), "/id")).transpose()
    }

    /// Returns a pin of the package, or `None` if the name is neither a dataset nor a task.
    fn pin(&self, org: &str, name: &str, version: &str) -> Result<Option<Pin>, String> {
        let mut pin = Pin::default();
        let Some(dataset) = self.dataset_id(org, name, version)? else {
            let task = self.task_version(org, name, version)?;
            if task.is_null() {
                return Ok(None);
            }
            pin.packages.insert(format!("{org}/{name}"), hash(&task, "/content_hash")?);
            return Ok(Some(pin));
        };
        for offset in (0..).step_by(PAGE) {
            let query = [
                ("select", "task_version_id,task_version:task_version_id(content_hash,package:package_id(name,org:org_id(name)))".into()),
                ("dataset_version_id", format!("eq.{dataset}")),
                ("order", "task_version_id.asc".into()),
                ("offset", offset.to_string()),
                ("limit", PAGE.to_string()),
            ];
            let rows = self.rows("dataset_version_task", &query)?;
            for row in &rows {
                let name = format!(
                    "{}/{}",
                    field(row, "/task_version/package/org/name")?,
                    field(row, "/task_version/package/name")?
                );
                pin.packages.insert(name, hash(row, "/task_version/content_hash")?);
            }
            if rows.len() < PAGE {
                break;
            }
        }
        Ok(Some(pin))
    }
}

fn field(row: &Json, pointer: &str) -> Result<String, String> {
    row.pointer(pointer)
        .and_then(Json::as_str)
        .map(str::to_owned)
        .ok_or_else(|| format!("its answer has no `{pointer}`; the package may be private"))
}

fn hash(row: &Json, pointer: &str) -> Result<String, String> {
    Ok(format!("sha256:{}", field(row, pointer)?.trim_start_matches("sha256:")))
}

pub fn resolve(reference: &str) -> Result<Pin, Diagnostic> {
    let (full_name, version) = split_version(reference);
    let (org, name) = full_name.split_once('/').unwrap_or_default();
    let pin = Service::new().and_then(|service| service.pin(org, name, version.unwrap_or("latest")));
    let pin = pin
        .map_err(|error| Diagnostic::error(format!("cannot look up `{reference}` in the package registry: {error}")))?;
    pin.filter(|pin| !pin.packages.is_empty())
        .ok_or_else(|| Diagnostic::error(format!("the package registry has no public dataset or task `{reference}`")))
}

impl Fetcher {
    pub(super) fn package(&self, full_name: &str, hash: &str) -> Result<TaskFolder, Diagnostic> {
        let (org, name) = full_name.split_once('/').unwrap_or_default();
        let fill = |folder: &Path| {
            (self.notify)(&format!("fetching {full_name}"));
            let service = Service::new()?;
            let archive = field(&service.task_version(org, name, hash)?, "/archive_path")?;
            let request = service.request(reqwest::Method::GET, &format!("storage/v1/object/packages/{archive}"))?;
            retry::download(request, |body| unpack(body, folder))
        };
        let root = downloads().and_then(|cache| cache.entry(&("package", full_name, hash), fill));
        let root = root.map_err(|error| Diagnostic::error(format!("cannot fetch `{full_name}`: {error}")))?;
        let id = TaskId::Package { org: org.to_owned(), name: name.to_owned(), r#ref: hash.to_owned() };
        Ok(TaskFolder {
            name: full_name.to_owned(),
            path: root.clone(),
            is_canonical: false,
            origin: Some(Origin { root, id, is_nested: false }),
        })
    }
}

fn unpack(gzipped: impl Read, folder: &Path) -> Result<(), String> {
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(gzipped).take(MAX_BYTES));
    let mut unpack = || {
        for entry in archive.entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            // `unpack_in` also refuses to write through a link that leads outside the folder.
            if !path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
                || !entry.unpack_in(folder)?
            {
                return Err(std::io::Error::other(format!("the path `{}` leaves the task", path.display())));
            }
        }
        Ok(())
    };
    // Read to the end, where gzip's checksum is, so that a truncated archive is not accepted.
    let whole = unpack().and_then(|()| std::io::copy(&mut archive.into_inner(), &mut std::io::sink()));
    whole.map(drop).map_err(|error| format!("its archive cannot be unpacked: {error}"))
}
