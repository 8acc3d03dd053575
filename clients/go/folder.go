package sandyard

import (
	"archive/tar"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"time"
	"unicode/utf16"
)

const ignoreFile = ".sandyardignore"

var (
	patternToken = regexp.MustCompile(`(?s)\[!?.[^\]]*\]|.`)
	unfitForName = regexp.MustCompile(`[^\w.]`)
)

// pack writes a tar archive of the folder, without what its ignore file names.
func pack(folder string, w io.Writer) error {
	files := os.DirFS(folder)
	ignored, err := readIgnoreFile(files)
	if err != nil {
		return err
	}
	archive := tar.NewWriter(w)
	err = fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
			return err
		case !ignored.MatchString(name) && !ignored.MatchString("/"+name) && !ignored.MatchString(path.Base(name)):
			return addMember(archive, files, name)
		case entry.IsDir():
			return fs.SkipDir
		}
		return nil
	})
	if err != nil {
		return invalid("folder", "cannot pack %s: %v", folder, err)
	}
	return archive.Close()
}

func addMember(archive *tar.Writer, files fs.FS, name string) error {
	info, err := fs.Lstat(files, name)
	if err != nil || info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
		return err
	}
	var target string
	if info.Mode()&fs.ModeSymlink != 0 {
		if target, err = fs.ReadLink(files, name); err != nil {
			return err
		}
	}
	header, err := tar.FileInfoHeader(info, target)
	if err != nil {
		return err
	}
	header.Name, header.ModTime = name, header.ModTime.Truncate(time.Second)
	if err := archive.WriteHeader(header); err != nil || !info.Mode().IsRegular() {
		return err
	}
	file, err := files.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(archive, file)
	return err
}

// readIgnoreFile returns one expression for all its shell patterns, in which * also matches a slash.
func readIgnoreFile(files fs.FS) (*regexp.Regexp, error) {
	content, err := fs.ReadFile(files, ignoreFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, invalid("folder", "%v", err)
	}
	choices := []string{`\.git`, `\.venv`, `__pycache__`}
	for line := range strings.Lines(strings.ReplaceAll(decodeText(content), "\r", "\n")) {
		switch line = strings.TrimSpace(line); {
		case strings.HasPrefix(line, "!"):
			return nil, invalid(ignoreFile, "patterns that start with `!` are not supported")
		case line != "" && line[0] != '#':
			pattern := strings.TrimRight(strings.TrimPrefix(strings.TrimPrefix(line, "./"), "**/"), "/")
			choices = append(choices, patternToken.ReplaceAllStringFunc(pattern, translateToken))
		}
	}
	ignored, err := regexp.Compile(`(?s)^(?:` + strings.Join(choices, "|") + `)$`)
	if err != nil {
		return nil, invalid(ignoreFile, "%v", err)
	}
	return ignored, nil
}

func translateToken(token string) string {
	switch {
	case token == "*":
		return ".*"
	case token == "?":
		return "."
	case len(token) > 3 && strings.HasPrefix(token, "[!"):
		return "[^" + regexp.QuoteMeta(token[2:len(token)-1]) + "]"
	case len(token) > 2 && token[0] == '[':
		return "[" + regexp.QuoteMeta(token[1:len(token)-1]) + "]"
	}
	return regexp.QuoteMeta(token)
}

// decodeText reads UTF-8, or what a byte order mark announces.
func decodeText(content []byte) string {
	for mark, order := range map[string]binary.ByteOrder{"\xff\xfe": binary.LittleEndian, "\xfe\xff": binary.BigEndian} {
		if rest, ok := bytes.CutPrefix(content, []byte(mark)); ok {
			units := make([]uint16, len(rest)/2)
			for i := range units {
				units[i] = order.Uint16(rest[2*i:])
			}
			return string(utf16.Decode(units))
		}
	}
	return strings.ToValidUTF8(strings.TrimPrefix(string(content), "\ufeff"), "\ufffd")
}

// defaultName is a folder's own name, made fit to be an agent's.
func defaultName(folder string) string {
	if absolute, err := filepath.Abs(folder); err == nil {
		folder = absolute
	}
	name := strings.TrimLeft(unfitForName.ReplaceAllString(filepath.Base(folder), "-"), "._-")
	return cmp.Or(name[:min(len(name), 64)], "agent")
}
