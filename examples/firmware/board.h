/* What main.c needs of a board. A vendor's SDK would supply these. */
void print(const char *text);
int main(void);
