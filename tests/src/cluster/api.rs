//! A client of the Kubernetes API, with an administrator's rights.

use std::io::{self, BufReader};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::Value;

use super::control_plane::{ADMIN_TOKEN, PORT};
use crate::client::Shared;
use crate::host::Host;
use crate::http;
use crate::tls::SERVER_NAME;
use crate::wait::PATIENCE;

type Connection = BufReader<StreamOwned<ClientConnection, Shared>>;

/// A cheap handle. It connects from the API server's own host, so no cut cable stops it.
#[derive(Clone)]
pub struct Api {
    host: Host,
    tls: Arc<ClientConfig>,
    idle: Arc<Mutex<Vec<Connection>>>,
}

impl Api {
    pub(super) fn new(host: &Host, tls: &Arc<ClientConfig>) -> Self {
        Self { host: host.clone(), tls: Arc::clone(tls), idle: Arc::default() }
    }

    fn connect(&self) -> io::Result<Connection> {
        let socket = self.host.enter(|| TcpStream::connect(("127.0.0.1", PORT)))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(2 * PATIENCE))?;
        let name = SERVER_NAME.try_into().map_err(io::Error::other)?;
        let session =
            ClientConnection::new(Arc::clone(&self.tls), name).map_err(io::Error::other)?;
        Ok(BufReader::new(StreamOwned::new(session, Shared(Arc::new(socket)))))
    }

    /// The status and the body, which is a JSON string if it is not JSON.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> io::Result<(u16, Value)> {
        let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: {SERVER_NAME}\r\n\
             Authorization: Bearer {ADMIN_TOKEN}\r\nContent-Type: application/{format}"
        );
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let exchange = |mut connection: Connection| {
            http::write(connection.get_mut(), &head, body.as_bytes())?;
            let reply = http::read(&mut connection)?;
            self.idle.lock().expect("the connections").push(connection);
            io::Result::Ok(reply)
        };
        // The server closes a connection that has been idle for long, and all when it restarts.
        let kept = self.idle.lock().expect("the connections").pop();
        let reply = match kept.map(exchange) {
            Some(Ok(reply)) => reply,
            _ => exchange(self.connect()?)?,
        };
        let text = || String::from_utf8_lossy(&reply.body).into();
        let body = serde_json::from_slice(&reply.body).unwrap_or_else(|_| text());
        Ok((reply.second_word().parse().map_err(io::Error::other)?, body))
    }

    /// The body of a request that must succeed.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        match self.request(method, path, body) {
            Ok((200..300, reply)) => reply,
            other => panic!("{method} {path}: {other:?}"),
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call("GET", path, &Value::Null)
    }

    #[track_caller]
    pub fn exists(&self, path: &str) -> bool {
        match self.request("GET", path, &Value::Null) {
            Ok((status @ (200 | 404), _)) => status == 200,
            other => panic!("GET {path}: {other:?}"),
        }
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path)["items"].take()).unwrap_or_default()
    }

    /// Creates an object where its kind and namespace say, and returns it as stored.
    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        self.call("POST", &format!("{}?fieldValidation=Strict", collection(object)), object)
    }

    /// Creates many objects, several at a time and in no order.
    pub fn create_all(&self, objects: &[Value]) {
        thread::scope(|scope| {
            for share in objects.chunks(objects.len().div_ceil(8).max(1)) {
                scope.spawn(move || share.iter().for_each(|object| drop(self.create(object))));
            }
        });
    }

    /// A JSON merge patch: null removes a key, and a list replaces the old one.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        self.call("PATCH", path, patch)
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.call("DELETE", path, &Value::Null);
    }
}

fn collection(object: &Value) -> String {
    let version = object["apiVersion"].as_str().expect("an object has an apiVersion");
    let root = if version == "v1" { "api" } else { "apis" };
    let kind = object["kind"].as_str().expect("an object has a kind").to_lowercase();
    match object["metadata"]["namespace"].as_str() {
        Some(namespace) => format!("/{root}/{version}/namespaces/{namespace}/{kind}s"),
        None => format!("/{root}/{version}/{kind}s"),
    }
}
