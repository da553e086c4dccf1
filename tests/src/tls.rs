//! One self-signed certificate, which every backend shows and every client trusts.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

pub const SERVER_NAME: &str = "api.lab.test";

pub struct Tls {
    pub pem: String,
    pub key_pem: String,
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
}

pub static TLS: LazyLock<Tls> = LazyLock::new(|| generate(&[]).expect("make a certificate"));

/// A certificate for [`SERVER_NAME`] and for `addresses`.
pub fn generate(addresses: &[IpAddr]) -> anyhow::Result<Tls> {
    let names = addresses.iter().map(IpAddr::to_string).chain([SERVER_NAME.to_owned()]);
    let made = rcgen::generate_simple_self_signed(names.collect::<Vec<_>>())?;
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, which a lab can spare")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let server = ServerConfig::builder_with_provider(Arc::clone(&provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key)?;
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone())?;
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Tls {
        pem: made.cert.pem(),
        key_pem: made.signing_key.serialize_pem(),
        server: Arc::new(server),
        client: Arc::new(client),
    })
}
