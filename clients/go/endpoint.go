package sandyard

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

// Config says how to reach a server. What is unset comes from SANDYARD_ADDRESS, SANDYARD_TOKEN and
// SANDYARD_TLS_*.
type Config struct {
	// Address is unix:///PATH, HOST:PORT or tls://HOST:PORT.
	Address string
	Token   string
	TLS     *tls.Config
	// ConnectTimeout is how long a new call waits for an absent server: by default 3 seconds, and not
	// at all for the first call.
	ConnectTimeout time.Duration
	// ReconnectTimeout is how long work that is under way waits after its last progress: by default a minute.
	ReconnectTimeout time.Duration
}

var (
	tcpAddress = regexp.MustCompile(`(?i)^(?:(tcp|http|tls|https)://)?(\[[0-9a-f:.]+\]|[\w.-]+)(?::(\d+))?/?$`)
	printable  = regexp.MustCompile(`^[ -~]*$`)
)

// dialOptions returns what grpc.NewClient needs to reach the address.
func dialOptions(address string, config Config) (string, []grpc.DialOption, error) {
	token := strings.TrimSpace(cmp.Or(config.Token, os.Getenv("SANDYARD_TOKEN")))
	if len(token) > 4096 || !printable.MatchString(token) {
		return "", nil, invalid("token", "must be at most 4,096 printable ASCII characters")
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithPerRPCCredentials(bearer(token)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 20 * time.Second, Timeout: 15 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 5 * time.Second,
		}),
		// The client knows which calls are safe to repeat; gRPC does not.
		grpc.WithDisableRetry(),
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16 << 20)),
	}
	if path, ok := strings.CutPrefix(address, "unix:"); ok || strings.HasPrefix(address, "/") {
		if path = strings.TrimPrefix(path, "//"); path == "" || len(path) > 107 {
			return "", nil, invalid("address", "a socket's path must hold 1 to 107 bytes")
		}
		dial := func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}
		return "passthrough:///localhost", append(options, grpc.WithContextDialer(dial)), nil
	}

	var scheme, host, port string
	if match := tcpAddress.FindStringSubmatch(address); match != nil {
		scheme, host, port = strings.ToLower(match[1]), match[2], match[3]
	}
	secure := scheme == "tls" || scheme == "https"
	if secure {
		port = cmp.Or(port, "443")
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return "", nil, invalid("address", "%q is not unix:///PATH, HOST:PORT or tls://HOST:PORT", address)
	}
	if config.TLS == nil {
		if config.TLS, err = tlsFromEnvironment(secure); err != nil {
			return "", nil, err
		}
	}
	if config.TLS != nil {
		options = append(options, grpc.WithTransportCredentials(credentials.NewTLS(config.TLS)))
	}
	return fmt.Sprintf("dns:///%s:%d", host, number), options, nil
}

type bearer string

func (token bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	if token == "" {
		return nil, nil
	}
	return map[string]string{"authorization": "Bearer " + string(token)}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }

func tlsFromEnvironment(secure bool) (*tls.Config, error) {
	read := func(name string) string { return expandHome(os.Getenv("SANDYARD_TLS_" + name)) }
	ca, certificate, key := read("CA"), read("CERTIFICATE"), read("KEY")
	config := &tls.Config{ServerName: read("SERVER_NAME")}
	if !secure && ca+certificate+key+config.ServerName == "" {
		return nil, nil
	}
	if (certificate == "") != (key == "") {
		return nil, invalid("tls", "a client certificate and its key go together; one is missing")
	}
	if ca != "" {
		pem, err := readPEM(ca, "tls.ca")
		if err != nil {
			return nil, err
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, invalid("tls.ca", "is not in PEM format")
		}
	}
	if certificate == "" {
		return config, nil
	}
	certificatePEM, err := readPEM(certificate, "tls.certificate")
	if err != nil {
		return nil, err
	}
	keyPEM, err := readPEM(key, "tls.key")
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certificatePEM, keyPEM)
	if err != nil {
		return nil, invalid("tls", "%v", err)
	}
	config.Certificates = []tls.Certificate{pair}
	return config, nil
}

// readPEM takes the path of a file, or its content.
func readPEM(source, field string) ([]byte, error) {
	if strings.Contains(source, "-----BEGIN ") {
		return []byte(source), nil
	}
	content, err := os.ReadFile(source)
	if err != nil {
		return nil, invalid(field, "%v", err)
	}
	return []byte(decodeText(content)), nil
}

// defaultAddress is where a server that was given no address listens.
func defaultAddress() (string, error) {
	base := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(base) {
		base = "~/.local/state"
	}
	state, err := filepath.Abs(expandHome(cmp.Or(os.Getenv("SANDYARD_STATE_DIR"), filepath.Join(base, "sandyard"))))
	if err != nil {
		return "", invalid("address", "%v", err)
	}
	if real, err := filepath.EvalSymlinks(state); err == nil {
		state = real
	}
	path := filepath.Join(state, "sandyard.sock")
	if len(path) <= 103 && printable.MatchString(path) && !strings.ContainsAny(path, " %?#,") {
		return "unix://" + path, nil
	}
	folder := fmt.Sprintf("/tmp/sandyard-%d", os.Geteuid())
	if !makePrivateFolder(folder) {
		return "", ErrFailedPrecondition.saying("%s is not a folder that only you can open; remove it", folder)
	}
	hash := sha256.Sum256([]byte(path))
	return fmt.Sprintf("unix://%s/%x.sock", folder, hash[:16]), nil
}

func expandHome(path string) string {
	if home, err := os.UserHomeDir(); err == nil && strings.HasPrefix(path, "~/") {
		return home + path[1:]
	}
	return path
}
