//! Looks up a release of a Python package in the user's package index, through `uv`.

use toml::de::{DeTable, DeValue};

use super::tool;

/// Any version would do, because no Python code in the wheels that are looked up is run.
pub const PYTHON: &str = "--python-version=3.12";

pub struct Release {
    pub version: String,
    pub source_url: Option<String>,
    pub wheels: Vec<WheelFile>,
}

pub struct WheelFile {
    /// The file's name, which may come with its folder or URL.
    pub name: String,
    pub url: Option<String>,
    pub sha256: Option<String>,
}

/// Returns the newest release that meets a requirement such as `name<=0.2.100`, or `None` if that release has no wheel.
pub fn find_release(requirement: &str) -> Result<Option<Release>, String> {
    // Without `--python`, `uv` would try to download the version that `PYTHON` names, for each lookup.
    let arguments = ["pip", "compile", "-", "--no-deps", "--universal", "--format=pylock.toml", PYTHON, "--python=any"];
    let text = tool::run(&mut tool::uv(&arguments), requirement)?;
    let lock = DeTable::parse(&text).map_err(|error| format!("`uv` gave no lock: {error}"))?;
    Ok(read_release(&DeValue::Table(lock.into_inner())))
}

fn read_release(lock: &DeValue) -> Option<Release> {
    let package = lock.get("packages")?.get_ref().get(0)?.get_ref();
    let wheels = package.get("wheels")?.get_ref().as_array()?.iter().map(|file| read_wheel(file.get_ref()));
    Some(Release {
        version: text_at(package, &["version"])?,
        source_url: text_at(package, &["sdist", "url"]),
        wheels: wheels.collect::<Option<_>>()?,
    })
}

fn read_wheel(file: &DeValue) -> Option<WheelFile> {
    let name = ["name", "url", "path"].into_iter().find_map(|key| text_at(file, &[key]))?;
    Some(WheelFile { name, url: text_at(file, &["url"]), sha256: text_at(file, &["hashes", "sha256"]) })
}

fn text_at(value: &DeValue, keys: &[&str]) -> Option<String> {
    keys.iter().try_fold(value, |value, key| Some(value.get(*key)?.get_ref()))?.as_str().map(str::to_owned)
}
